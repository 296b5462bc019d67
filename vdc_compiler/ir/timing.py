"""How long the machine's basic actions take. Fitted to traces of an H100, and shared by every cost estimate."""

LAUNCH_US = 5.0
HOP_US = 1.0  # from a producer's last store until its consumers have seen the signal
POLL_US = 0.1  # the same, where consumers poll the data itself
QUEUE_US = 1.5  # added to any trip to L2 while the weights saturate the memory
DISPATCH_US = 0.15  # to start an instruction
L2_READ_US = 0.45
L2_BYTES_PER_CYCLE = 22  # into one SM, while all SMs read
STREAM_BYTES_PER_CYCLE = 26  # that one SM's ring sustains, where few SMs share the memory
ELEMENTS_PER_US = 24_000  # that generated scalar code computes on one SM
TILE_PAIR_US = 0.3  # to multiply two tiles with mma.sync
KEY_BLOCK_US = 0.7  # for attention over a tile of keys and one of values
MERGE_US = 2.4  # for three trips to L2: to store the sums of a KV split, take a ticket, and read the others'
SHORT_COPY_SHARE = 0.9  # of the memory's speed, which warps reach that copy a strip's short rows
SECTOR_COPY_SHARE = 0.7  # the same, where a row is a single sector of 32 bytes
