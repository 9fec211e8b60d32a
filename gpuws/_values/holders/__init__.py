"""Finding the variables and objects that keep some memory alive."""
