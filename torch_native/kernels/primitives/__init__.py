"""What one thread does: instructions, control flow, memory accesses and index arithmetic."""
