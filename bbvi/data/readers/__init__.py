"""Each format into a ``Table``; `bbvi.data.read.read_table` picks the reader."""
