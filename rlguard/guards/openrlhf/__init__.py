"""Guards for OpenRLHF."""
