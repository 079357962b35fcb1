"""What `rlguard check` does: runs a framework's own dataset preparation under the guards, and counts."""
