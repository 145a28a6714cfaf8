"""The bundled models. Each is a function from `Inputs` to `Outputs`, written with the public builder."""
