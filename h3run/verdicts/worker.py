"""A process that judges videos for `index`: a line of JSON in for each, and a line out. It ends when its input does."""

import json
import sys

from h3run.errors import InputError
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.evaluate import evaluate


def answer(question: bytes) -> str:
    video, criteria = json.loads(question)
    try:
        return evaluate(video, criteria=Criteria(**criteria)).model_dump_json(include={"verdict", "judged"})
    except (InputError, OSError) as error:
        return json.dumps({"error": str(error)})


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(answer(line), flush=True)
