"""What one request may cost. docs/limits.md states each of these."""

BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
WRITE_SECONDS = 30  # for a client to take the next part of a response
BACKLOG = 2**17  # tokens and log-probabilities that a stream's client has not taken yet
NESTING = 64
COMPLETIONS = 128  # the prompts, times `n`
MESSAGES = 10_000
ECHOED_LOGPROBS = 2**21  # of prompts' tokens and their alternatives, in all choices
TEXTS = 2048  # to embed or rerank
CONSTRAINT_CHARACTERS = 200_000  # of a schema, a grammar, a regex, or all the tools
