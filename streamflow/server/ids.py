"""Random identifiers in OpenAI's form. They are unguessable, so they also serve as secrets."""

import secrets


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
