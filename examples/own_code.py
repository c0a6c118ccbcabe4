"""A reward and an eval for own-code.yaml. One function could serve as both."""


def brevity(prompt: str, completion: str, row: dict) -> float:
    return -len(completion.split()) / 10


def manners(prompt: str, completion: str, row: dict) -> dict[str, float]:
    return {"polite": "please" in completion.lower(), "correct": row["thing"] in completion}
