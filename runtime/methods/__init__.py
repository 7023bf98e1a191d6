"""The methods of `Network`: one for each kind of layer, with the arguments that people expect to write by hand."""
