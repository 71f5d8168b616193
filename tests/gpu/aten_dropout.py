"""What `native_dropout` draws on CUDA, modelled thread by thread, where our kernel goes counter by counter."""

import numpy as np


def philox(counter, key):
    """Philox4x32-10, on arrays of 32-bit words held in uint64."""
    (a, b, c, d), (k0, k1), low, half = counter, key, np.uint64(0xFFFFFFFF), np.uint64(32)
    for _ in range(10):
        first, second = np.uint64(0xD2511F53) * a, np.uint64(0xCD9E8D57) * c
        a, b, c, d = (second >> half) ^ b ^ k0, second & low, (first >> half) ^ d ^ k1, first & low
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & low, (k1 + np.uint64(0xBB67AE85)) & low
    return a, b, c, d


class Threads:
    """cuRAND's state in each thread of a launch."""

    def __init__(self, count, seed, offset):
        self.ids, self.key, self.counter = np.arange(count), np.uint64(divmod(seed, 1 << 32)[::-1]), offset // 4

    def uniform4(self):
        high, low = (np.full(len(self.ids), word, np.uint64) for word in divmod(self.counter, 1 << 32))
        self.counter += 1
        words = philox((low, high, self.ids.astype(np.uint64), np.zeros_like(low)), self.key)
        return [word.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33) for word in words]


def draw(size, vector, keep, resident_threads, seed, offset):
    """The flat mask, and the generator's next offset. `keep` is a NumPy float of the type that it is compared in."""
    count = min(-(-size // 256) * 256, resident_threads)
    threads, mask = Threads(count, seed, offset), np.zeros(size, dtype=bool)
    for start in range(0, size, count * (vector if vector > 1 else 4)):
        numbers = threads.uniform4() + (threads.uniform4() if vector == 8 else [])
        for lane in range(vector if vector > 1 else 4):
            places = start + (threads.ids * vector + lane if vector > 1 else lane * count + threads.ids)
            mask[places[places < size]] = (numbers[lane] < keep)[places < size]
    return mask, offset + ((size - 1) // (count * 4) + 1) * 4
