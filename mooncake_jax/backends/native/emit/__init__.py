"""From lazy arrays to loops: which are stored, which share a loop, and where each lies in memory."""
