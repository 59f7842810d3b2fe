"""Writing with a language model, for `generate` and for the tasks that learn from what it writes.

sampler     completes many prompts at once
draws       chooses a token, by noise that depends on nothing but a key and a position
decoders    run a model one token at a time
rollouts    whole replies, with the turns of any tools
tools       the user's functions, and how a chat template calls them
peers       what the ranks owe each other meanwhile
"""
