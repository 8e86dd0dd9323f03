"""Random logits, and settings to sample them with."""

import numpy as np

from relight.backends.sampling import SampleRow, noise_key

NONE = np.empty(0, np.int32)
PLAIN = SampleRow(0, 1.0, 0, 1.0, 0.0, 0, 1.0, 0.0, 0.0, NONE, NONE)


def draws(how, count):
    return [how._replace(noise_key=noise_key(7, 0, position)) for position in range(count)]


def random_case(rng, numbers, vocab):
    logits = (numbers.standard_normal(vocab) * rng.choice([0.1, 3, 30])).astype(np.float32)
    if rng.random() < 0.2:
        logits = logits.round()  # many ties
    seen = np.unique(numbers.integers(vocab, size=rng.choice([0, 40]))).astype(np.int32)
    how = PLAIN._replace(
        temperature=rng.choice([0, 0.01, 0.7, 2]),
        top_k=rng.choice([0, 1, 3, 40, 3000]),
        top_p=rng.choice([1, 1, 0.953, 0.31, 1e-40]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        repetition_penalty=rng.choice([1, 1.3, 0.5, 1e300, 1e-300]),
        frequency_penalty=rng.choice([0, 2, -0.5]),
        presence_penalty=rng.choice([0, 1]),
        seen_ids=seen,
        output_counts=numbers.integers(3, size=len(seen), dtype=np.int32),
    )
    if rng.random() < 0.5:
        kept, *biased = numbers.permutation(vocab)[:9]
        flags = numbers.random(rng.randint(kept + 1, vocab + 40)) < rng.choice([0.01, 0.5])
        flags[kept] = True
        how = how._replace(
            biased_ids=np.array(biased, np.int32),
            biases=numbers.choice([-np.inf, -100, 2.5, 100], len(biased)).astype(np.float32),
            allowed=np.packbits(flags, bitorder="little") if rng.random() < 0.7 else how.allowed,
        )
    return logits, how
