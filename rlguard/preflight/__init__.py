"""For `rlguard check`, this runs a framework's own dataset preparation under the guards, and counts."""
