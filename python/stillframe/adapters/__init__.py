"""One file for each wrapper or tensor type. torch's private attributes are used only here."""
