"""YAML and JSON files, read into values that remember their file and line."""
