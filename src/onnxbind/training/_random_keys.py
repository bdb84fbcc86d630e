"""SplitMix64, which makes a step's key for dropout from a seed and a count."""

# SplitMix64: what it adds, then each round's shift and factor.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def mixed(number: int) -> int:
    """SplitMix64's output for the state `number`: each bit depends on all of the state's."""
    number = (number + INCREMENT) % 2**64
    for shift, factor in ROUNDS:
        number = (number ^ number >> shift) * factor % 2**64
    return number


def unmixed(number: int) -> int:
    """The inverse of `mixed`."""
    for shift, factor in reversed(ROUNDS):
        number = number * pow(factor, -1, 2**64) % 2**64
        number ^= number >> shift ^ number >> 2 * shift
    return (number - INCREMENT) % 2**64
