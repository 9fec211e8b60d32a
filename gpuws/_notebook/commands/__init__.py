"""`%gpu` and `%%gpu`. `table` lists the commands; parsing, help and Tab completion all follow from it."""
