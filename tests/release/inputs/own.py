def brevity(prompt, completion, row):
    return -len(completion) / 10
