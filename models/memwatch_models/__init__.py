"""The models: one decoder that serves every text family, the vision families, and weight loading.

`families` reads a checkpoint's config.json into a `config.ModelConfig`. `decoder` builds the model from
`blocks` and `layers`, which ask a `loader.Loader` for their rank's part of each weight.
"""
