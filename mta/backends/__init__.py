"""Each backend compiles kernel bodies to machine code for one device type."""
