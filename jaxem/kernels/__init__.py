"""The row-by-row work of an E step. The XLA forms are the specification of the Mosaic GPU forms."""
