"""The log stores a chat prompt as JSON. People read it as turns."""

import json


def turns(prompt: str) -> list[tuple[str, str]]:
    """Roles and contents. Anything but a plain chat is one turn with no role."""
    try:
        messages = json.loads(prompt) if prompt.startswith("[{") else []
    except (ValueError, RecursionError):
        messages = []
    found = []
    for message in messages:
        match message:
            case {"role": str(role), "content": str(content), **rest} if not rest:
                found.append((role, content.encode(errors="backslashreplace").decode()))
    return found if found and len(found) == len(messages) else [("", prompt)]


def question(prompt: str) -> str:
    """The last thing the user said, which is what tells one case from another."""
    return next((content for role, content in reversed(turns(prompt)) if role == "user"), prompt)
