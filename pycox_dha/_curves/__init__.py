"""The one prediction path. A model supplies its curves, and `Query` answers from them."""
