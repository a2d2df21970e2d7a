// Adds up CUPTI's records of all that runs on the GPU, by kernel name and grid. gpu_times.py builds this module.
//
// CUPTI calls it from threads of its own, so nothing but `totals` touches Python.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <stdint.h>

enum { MEMCPY = 1, MEMSET = 2, CONCURRENT_KERNEL = 10, PEER_MEMCPY = 22 };  // CUPTI's kinds of activity
enum { BUFFER_BYTES = 256 << 10, SLOTS = 1 << 16, LARGEST_BUCKET = 1 << 24 };

// The start of CUpti_ActivityKernel4 and of all its later versions. Copies have their times in the same place.
typedef struct {
  uint32_t kind, unused_0[3];
  uint64_t start, end, completed;
  uint32_t device, context, stream;
  int32_t grid[3];
  uint32_t unused_1[10];
  const char *name;
} Record;

typedef struct {
  char *name;
  int32_t grid[3];
  uint64_t calls, nanoseconds;
} Total;

static int (*next_record)(uint8_t *, size_t, Record **);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Total slots[SLOTS];
static int used[SLOTS], used_count;
static uint64_t *bounds;  // the times at which counting stops and starts again, in turn
static size_t bound_count;

// As `targets.hard_coded.buckets.bucket`.
static int32_t bucket(int32_t length) {
  return length < 2 ? length : length > LARGEST_BUCKET ? 2 * LARGEST_BUCKET : 1 << (32 - __builtin_clz(length - 1));
}

static int is_counted(uint64_t time) {
  size_t low = 0, high = bound_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    bounds[middle] <= time ? (low = middle + 1) : (high = middle);
  }
  return low % 2 == 0;
}

static void add(const char *name, const int32_t *lengths, uint64_t nanoseconds) {
  int32_t grid[3] = {0, 0, 0};
  uint64_t hash = 0;
  if (used_count > SLOTS / 2) lengths = NULL;  // then new names still find a slot, and old ones lose their grids
  if (used_count > SLOTS - 2) name = "";
  for (int axis = 0; lengths && axis < 3; axis++) hash = hash * 131 + (grid[axis] = bucket(lengths[axis]));
  for (const char *letter = name; *letter; letter++) hash = hash * 131 + *letter;
  int at = hash * 0x9E3779B97F4A7C15 >> 48;
  while (slots[at].name && (memcmp(slots[at].grid, grid, sizeof(grid)) || strcmp(slots[at].name, name))) {
    at = (at + 1) % SLOTS;
  }
  if (!slots[at].name) {
    if (!(slots[at].name = strdup(name))) return;
    memcpy(slots[at].grid, grid, sizeof(grid));
    used[used_count++] = at;
  }
  slots[at].calls++;
  slots[at].nanoseconds += nanoseconds;
}

static void buffer_requested(uint8_t **buffer, size_t *size, size_t *most_records) {
  *buffer = calloc(BUFFER_BYTES, 1);
  *size = *buffer ? BUFFER_BYTES : 0;
  *most_records = 0;
}

static void buffer_completed(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid_size) {
  Record *record = NULL;
  pthread_mutex_lock(&lock);
  while (valid_size && !next_record(buffer, valid_size, &record)) {
    int is_kernel = record->kind == CONCURRENT_KERNEL;
    if (!is_kernel && record->kind != MEMCPY && record->kind != MEMSET && record->kind != PEER_MEMCPY) continue;
    if (!record->start || record->end < record->start || !is_counted(record->start)) continue;
    const char *name = !is_kernel ? "Memcpy" : record->name ? record->name : "";
    add(name, is_kernel ? record->grid : NULL, record->end - record->start);
  }
  pthread_mutex_unlock(&lock);
  free(buffer);
}

// callbacks(address of cuptiActivityGetNextRecord) returns the addresses for cuptiActivityRegisterCallbacks.
static PyObject *callbacks(PyObject *module, PyObject *address) {
  next_record = PyLong_AsVoidPtr(address);
  return Py_BuildValue("NN", PyLong_FromVoidPtr(buffer_requested), PyLong_FromVoidPtr(buffer_completed));
}

// toggle(time) stops the counting of what starts from that time on, or starts it again.
static PyObject *toggle(PyObject *module, PyObject *time) {
  pthread_mutex_lock(&lock);
  uint64_t *longer = realloc(bounds, (bound_count + 1) * sizeof(*bounds));
  if (longer) (bounds = longer)[bound_count++] = PyLong_AsUnsignedLongLong(time);
  pthread_mutex_unlock(&lock);
  return longer ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

// totals() returns a list of (name, grid, calls, microseconds).
static PyObject *totals(PyObject *module, PyObject *unused) {
  PyObject *list = PyList_New(0);
  for (int number = 0; list; number++) {
    pthread_mutex_lock(&lock);
    Total total = number < used_count ? slots[used[number]] : (Total){NULL};
    pthread_mutex_unlock(&lock);
    if (!total.name) break;
    PyObject *row = Py_BuildValue(
        "y(iii)Kd", total.name, total.grid[0], total.grid[1], total.grid[2], total.calls, total.nanoseconds / 1e3);
    if (!row || PyList_Append(list, row)) Py_CLEAR(list);
    Py_XDECREF(row);
  }
  return list;
}

static PyMethodDef functions[] = {
    {"callbacks", callbacks, METH_O},
    {"toggle", toggle, METH_O},
    {"totals", totals, METH_NOARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tuner_gpu_times", NULL, -1, functions};

PyMODINIT_FUNC PyInit_tuner_gpu_times(void) { return PyModule_Create(&definition); }
