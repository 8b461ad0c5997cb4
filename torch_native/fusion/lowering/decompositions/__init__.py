"""ATen's ops in terms of those that have a lowering, where torch's own rule has other ops or takes more steps."""
