"""Models to and from files: `codec` makes JSON and arrays of a state, and `files` stores them."""
