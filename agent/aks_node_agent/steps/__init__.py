"""The kinds of wanted state that phases are made of."""
