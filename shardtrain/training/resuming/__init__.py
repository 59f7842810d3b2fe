"""What lets a run go on later: its folder, its identity, its state, and when that is saved and loaded."""
