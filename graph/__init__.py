"""The IR: types, ops, builder, verifier, text and serialised forms, passes and plans."""
