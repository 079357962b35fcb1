"""These helpers read the tables of the datasets library."""
