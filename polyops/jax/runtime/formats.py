"""What Python and the compiled handler share. Both are arrays of int64.

A *program* is a custom call's one attribute: its device, its count of launches, and then the launches. Each is a count
of words, and a `Word` kind and a value for each. The handler resolves those to a launch's header and then its params.
So a program holds no address, and means the same in every process.

The *state* is one process's: the addresses of what the handler calls, and its table of kernels.
"""

from polyops.backends.cpu.runtime import task_queue

CPU, CUDA = range(2)  # a program's device

# The kinds of word. The value is the word itself, a position among the call's arguments and then its results, the key
# of a kernel, or the position of another word of the launch, whose address is meant.
LITERAL, BUFFER, KERNEL, POINTER = range(4)
MOST_WORDS = 4096

# A CPU launch's header is line 0 of the task queue. In place of the generation it has the most sleepers to wake.
MOST_WOKEN, CPU_PARAMS = task_queue.GENERATION, task_queue.LINE
# A CUDA launch's header is a CUlaunchConfig, the kernel, and an array of one pointer, to the params.
STREAM, ATTRIBUTES, ATTRIBUTE_COUNT, FUNCTION, PARAMS_POINTER, CUDA_PARAMS = range(4, 10)

TASK_QUEUE, LEAD, FOLLOW, NO_KERNEL_MESSAGE, NO_MEMORY_MESSAGE = range(5)
DRIVER_FUNCTIONS = "cuStreamGetCtx", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernelEx", "cuGetErrorString"
GET_CONTEXT, PUSH_CONTEXT, POP_CONTEXT, LAUNCH, ERROR_STRING = range(5, 10)
REPORTED_STREAM = 10  # that of the latest CUDA program with no launches
ASLEEP = 16  # a flag for each worker
DOORBELLS = ASLEEP + task_queue.MOST_THREADS  # a lock for each worker, which it waits for
SPARE_SCRATCH = DOORBELLS + task_queue.MOST_THREADS  # the address of each block that no call is using, or 0
# A hash table of chains. An entry holds a key, an address and the next entry. A GPU's context is added to the key.
BUCKETS, BUCKET_COUNT = SPARE_SCRATCH + task_queue.MOST_THREADS, 1024
KEY, ADDRESS, NEXT = range(3)
STATE_LENGTH = BUCKETS + BUCKET_COUNT
