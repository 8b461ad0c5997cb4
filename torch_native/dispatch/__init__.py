"""What an op declares, and how torch and a direct call reach it: registration, the override, autograd and replay."""
