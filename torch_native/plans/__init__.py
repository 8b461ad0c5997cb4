"""What host and device agree on: problems, plans, kernel configurations and parameter blocks. All is plain data."""
