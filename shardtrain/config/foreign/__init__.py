"""Other tools' configs, read as those tools read them and translated into recipe sections."""
