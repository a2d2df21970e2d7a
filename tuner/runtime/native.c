// A hit: the key of a call, its arguments, and its launch. native.py builds this module and makes what it reads.
//
// It raises no error of its own. What it does not know, and a launch that fails, are left to the Python path.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <ATen/dlpack.h>
#include <cuda.h>

enum { MOST_ARGUMENTS = 128, MOST_WORDS = 1024, MOST_RANK = 8, SCRATCH_POINTERS = 2, LARGEST_BUCKET = 1 << 24 };

static CUresult (*launch_kernel)(const CUlaunchConfig *, CUfunction, void **, void **);
static const DLPackExchangeAPI *dlpack;
static PyObject *tensor_type, *parameter_type, *current_device, *current_stream, *is_deterministic;
static PyObject *grid_name, *best_config_name, *is_neg_name;

// Launching

typedef struct {
  int64_t function, threads, shared_bytes, is_dependent, grid[3], count;
  struct {
    int64_t source, constant;  // a position among the call's values, or -1 for the constant
  } parameters[];
} Launch;

static Launch *launch_in(PyObject *bytes) { return (Launch *)PyBytes_AS_STRING(bytes); }

// Whether it has been launched.
static int run(Launch *launch, const int64_t *grid, int64_t *values, void *stream) {
  if (!grid[0] || !grid[1] || !grid[2]) return 1;
  int64_t null = 0;
  void *parameters[MOST_ARGUMENTS + SCRATCH_POINTERS];
  for (int at = 0; at < launch->count; at++) {
    int64_t source = launch->parameters[at].source;
    parameters[at] = source < 0 ? &launch->parameters[at].constant : &values[source];
  }
  for (int at = 0; at < SCRATCH_POINTERS; at++) parameters[launch->count + at] = &null;
  CUlaunchAttribute dependent = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  dependent.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config = {
      grid[0], grid[1], grid[2], launch->threads, 1, 1, launch->shared_bytes, stream, &dependent, launch->is_dependent};
  CUresult status;
  Py_BEGIN_ALLOW_THREADS;
  status = launch_kernel(&config, (CUfunction)launch->function, parameters, NULL);
  Py_END_ALLOW_THREADS;
  return status == CUDA_SUCCESS;
}

// Keys: a tuple of some words, as bytes, and of the objects that count by their values.

typedef struct {
  int64_t words[MOST_WORDS];
  PyObject *objects[MOST_ARGUMENTS + 4];  // borrowed
  int used, count;
} Key;

static void add_word(Key *key, int64_t word) { key->words[key->used++] = word; }

static void add_object(Key *key, PyObject *value) {
  add_word(key, (int64_t)Py_TYPE(value));
  key->objects[key->count++] = value;
}

static int has_space(Key *key) { return key->used + 2 * MOST_RANK + 4 <= MOST_WORDS; }

static PyObject *finished(Key *key) {
  PyObject *words = PyBytes_FromStringAndSize((char *)key->words, key->used * sizeof(int64_t));
  PyObject *tuple = words ? PyTuple_New(1 + key->count) : NULL;
  if (!tuple) {
    Py_XDECREF(words);
    return NULL;
  }
  PyTuple_SET_ITEM(tuple, 0, words);
  for (int at = 0; at < key->count; at++) PyTuple_SET_ITEM(tuple, 1 + at, Py_NewRef(key->objects[at]));
  return tuple;
}

static int is_plain_tensor(PyObject *value) {
  return (PyObject *)Py_TYPE(value) == tensor_type || (PyObject *)Py_TYPE(value) == parameter_type;
}

static int read_tensor(PyObject *value, DLTensor *tensor, int64_t *address) {
  if (dlpack->dltensor_from_py_object_no_sync(value, tensor)) {
    PyErr_Clear();
    return 0;
  }
  *address = (int64_t)tensor->data + tensor->byte_offset;
  return 1;
}

// Its dtype, device, rank and alignment. A tensor with no storage of its own has a low address, and is refused.
static int add_tensor(Key *key, PyObject *value, DLTensor *tensor, int64_t *address) {
  if (!read_tensor(value, tensor, address) || tensor->ndim > MOST_RANK) return 0;
  if (tensor->ndim && !tensor->strides) return 0;
  if (*address && !(*address >> 32)) return 0;
  add_word(key, 'T' | (*address & 15) << 8 | tensor->ndim << 12 | tensor->dtype.code << 16 | (int64_t)tensor->dtype.bits << 24 | (int64_t)tensor->dtype.lanes << 32);
  add_word(key, (int64_t)tensor->device.device_type << 32 | (uint32_t)tensor->device.device_id);
  return 1;
}

static void add_lengths(Key *key, const int64_t *lengths, int rank) {
  for (int dim = 0; dim < rank; dim++) add_word(key, lengths[dim]);
}

// All that `core.tensors.layout` reads: which strides are 0 or 1, and their order.
static int64_t layout(const DLTensor *tensor) {
  int64_t bits = 0;
  for (int dim = 0; dim < tensor->ndim; dim++) {
    bits = bits << 2 | (tensor->strides[dim] < 2 ? tensor->strides[dim] : 2);
    for (int before = 0; before < dim; before++) bits = bits << 1 | (tensor->strides[before] < tensor->strides[dim]);
  }
  return bits;
}

// A decorated kernel

enum { LAUNCHES, ROLES, NAMES, POSITIONS, BUCKET, DEFAULTS, OWNER, PYTHON_PATH, TILES };  // of a kernel's table
// A hard-coded kernel has None for its tiles. Its key has the buckets of its integers and of its grid instead.
enum { CONFIG, IS_WATCHED, KNOWN, HEURISTICS, BY_RESULTS };                       // of an entry in its launches
enum { LAUNCH, COMPILED, SUPPLIED };                                              // for the heuristics' results
enum { RUN_TIME = 'r', KEYED = 'k', CONSTANT = 'c' };                             // roles of parameters

typedef struct {
  PyObject *device, *grid;            // owned. A hard-coded kernel's grid is evaluated for its key
  PyObject *given[MOST_ARGUMENTS];    // by parameter, or NULL
  int64_t values[MOST_ARGUMENTS];
} Arguments;

// Equal where `targets.hard_coded.buckets.bucket` is.
static int64_t bucket_of(int64_t length) {
  return length < 2 ? length > 0 : length > LARGEST_BUCKET ? 64 : 65 - __builtin_clzll(length - 1);
}

// Folds into `word` what `core.traits.tile_bits` gives for a length.
static uint64_t with_tile_bits(uint64_t word, int64_t length, PyObject *packed) {
  const int64_t *tiles = (const int64_t *)PyByteArray_AS_STRING(packed);
  for (size_t at = 0; at < PyByteArray_GET_SIZE(packed) / sizeof(int64_t); at++) {
    int64_t tile = tiles[at], rest = tile & (tile - 1) ? length % tile : length & (tile - 1);
    word = word * 5 + (rest != 0) + 2 * (length > tile) + 1;
  }
  return word;
}

static uint64_t shape_class(const DLTensor *tensor, PyObject *tiles) {
  uint64_t word = 0, elements = 1;
  for (int dim = 0; dim < tensor->ndim; dim++) {
    word = with_tile_bits(word, tensor->shape[dim], tiles);
    elements *= tensor->shape[dim];
  }
  return tensor->ndim > 1 ? with_tile_bits(word, elements, tiles) : word;
}

// Equal for the values that Triton specialises alike.
static int add_argument(Key *key, PyObject *value, int is_keyed, PyObject *tiles, int64_t *bits) {
  if (PyLong_CheckExact(value)) {
    int overflows;
    *bits = PyLong_AsLongLongAndOverflow(value, &overflows);
    add_word(key, 'I' | (*bits == 1) << 8 | !(*bits & 15) << 9 | (*bits == (int32_t)*bits) << 10 | (*bits < 0) << 11);
    add_word(key, is_keyed ? *bits : tiles == Py_None ? bucket_of(*bits) : (int64_t)with_tile_bits(0, *bits, tiles));
    return !overflows;
  }
  if (is_plain_tensor(value)) {
    DLTensor tensor;
    if (!add_tensor(key, value, &tensor, bits)) return 0;
    add_word(key, layout(&tensor));
    if (is_keyed) add_lengths(key, tensor.shape, tensor.ndim);
    if (!is_keyed && tiles != Py_None) add_word(key, shape_class(&tensor, tiles));
    return 1;
  }
  if (PyFloat_CheckExact(value)) {
    float single = PyFloat_AS_DOUBLE(value);
    memcpy(bits, &single, sizeof(single));
  } else if (PyBool_Check(value) || value == Py_None) {
    *bits = value == Py_True;
    is_keyed |= tiles == Py_None;
  } else {
    return 0;
  }
  is_keyed ? add_object(key, value) : add_word(key, (int64_t)Py_TYPE(value));
  return 1;
}

// A copy of `known`, with the arguments that were given.
static PyObject *by_name(PyObject *table, PyObject *known, Arguments *arguments) {
  PyObject *names = PyTuple_GET_ITEM(table, NAMES), *named = PyDict_Copy(known);
  for (int at = 0; named && at < PyTuple_GET_SIZE(names); at++) {
    if (arguments->given[at] && PyDict_SetItem(named, PyTuple_GET_ITEM(names, at), arguments->given[at])) Py_CLEAR(named);
  }
  return named;
}

static int read_grid(PyObject *grid, int64_t *lengths) {
  if (!(PyTuple_Check(grid) || PyList_Check(grid)) || !PySequence_Fast_GET_SIZE(grid)) return 0;
  for (int axis = 0; axis < 3; axis++) {
    lengths[axis] = axis < PySequence_Fast_GET_SIZE(grid) ? PyLong_AsLongLong(PySequence_Fast_GET_ITEM(grid, axis)) : 1;
    if (lengths[axis] < 0 || lengths[axis] > INT32_MAX) {
      PyErr_Clear();
      return 0;
    }
  }
  return 1;
}

// Whether the grid's buckets have been added. The Python path reports an error of a callable grid.
static int add_grid(Key *key, PyObject *table, Arguments *arguments) {
  int64_t lengths[3];
  if (PyCallable_Check(arguments->grid)) {
    PyObject *named = by_name(table, PyTuple_GET_ITEM(table, DEFAULTS), arguments);
    Py_SETREF(arguments->grid, named ? PyObject_CallOneArg(arguments->grid, named) : NULL);
    Py_XDECREF(named);
    PyErr_Clear();
  }
  if (!arguments->grid || !has_space(key) || !read_grid(arguments->grid, lengths)) return 0;
  for (int axis = 0; axis < 3; axis++) add_word(key, bucket_of(lengths[axis]));
  return 1;
}

// torch's deterministic mode allows fewer configs, and a program may switch it at any time.
static void add_mode(Key *key) {
  PyObject *mode = PyObject_CallNoArgs(is_deterministic);
  add_word(key, mode == Py_True);
  Py_XDECREF(mode);
}

// NULL with no error for a call that has no key here. `args` start with the grid.
static PyObject *key_of_launch(PyObject *table, PyObject *const *args, Py_ssize_t count, PyObject *keywords, Arguments *arguments) {
  PyObject *roles = PyTuple_GET_ITEM(table, ROLES), *bucket = PyTuple_GET_ITEM(table, BUCKET);
  arguments->grid = Py_NewRef(*args);
  args++, count--;
  Py_ssize_t parameters = PyBytes_GET_SIZE(roles), all = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  if (parameters > MOST_ARGUMENTS || all > MOST_ARGUMENTS || count > parameters) return NULL;
  if (!(arguments->device = PyObject_CallNoArgs(current_device))) return NULL;
  Key key;
  key.used = key.count = 0;
  add_mode(&key);
  add_object(&key, arguments->device);
  add_object(&key, keywords ? keywords : Py_None);
  memset(arguments->given, 0, parameters * sizeof(PyObject *));
  for (Py_ssize_t number = 0; number < all; number++) {
    Py_ssize_t at = number;
    if (number >= count) {
      PyObject *position = PyDict_GetItem(PyTuple_GET_ITEM(table, POSITIONS), PyTuple_GET_ITEM(keywords, number - count));
      at = position ? PyLong_AsSsize_t(position) : -1;
    }
    char role = at < 0 ? CONSTANT : PyBytes_AS_STRING(roles)[at];  // an option, such as num_warps, has no position
    if (!has_space(&key)) return NULL;
    if (at >= 0) arguments->given[at] = args[number];
    if (role == CONSTANT) {
      add_object(&key, args[number]);
    } else if (!add_argument(&key, args[number], role == KEYED, PyTuple_GET_ITEM(table, TILES), &arguments->values[at])) {
      return NULL;
    }
  }
  if (PyTuple_GET_ITEM(table, TILES) == Py_None && !add_grid(&key, table, arguments)) return NULL;
  if (bucket == Py_None) return finished(&key);
  PyObject *named = by_name(table, PyTuple_GET_ITEM(table, DEFAULTS), arguments);
  PyObject *values = named ? PyObject_CallOneArg(bucket, named) : NULL, *result = NULL;
  if (values) {
    add_object(&key, values);
    result = finished(&key);
  }
  Py_XDECREF(named);
  Py_XDECREF(values);
  return result;
}

// A new reference, or NULL with no error, also for a key that has no hash.
static PyObject *looked_up(PyObject *dict, PyObject *key) {
  PyObject *found = PyDict_GetItemWithError(dict, key);
  if (!found) PyErr_Clear();
  return Py_XNewRef(found);
}

static PyObject *results_of(PyObject *heuristics, PyObject *named) {
  PyObject *results = PyTuple_New(PyTuple_GET_SIZE(heuristics));
  for (int at = 0; results && at < PyTuple_GET_SIZE(heuristics); at++) {
    PyObject *pair = PyTuple_GET_ITEM(heuristics, at), *result = PyObject_CallOneArg(PyTuple_GET_ITEM(pair, 1), named);
    PyTuple_SET_ITEM(results, at, result);
    if (!result || PyDict_SetItem(named, PyTuple_GET_ITEM(pair, 0), result)) Py_CLEAR(results);
  }
  return results;
}

// The compiled kernel that it has launched, or NULL. An error is then that of the user's grid or heuristic.
static PyObject *launch_entry(PyObject *table, PyObject *entry, PyObject *grid, Arguments *arguments) {
  PyObject *heuristics = PyTuple_GET_ITEM(entry, HEURISTICS), *compiled = NULL;
  PyObject *watched = NULL, *named = NULL, *results = NULL, *found = NULL, *computed = NULL, *stream = NULL;
  int has_heuristics = PyTuple_GET_SIZE(heuristics), is_function = PyCallable_Check(grid);
  int64_t lengths[3];
  if (!(watched = PyObject_CallNoArgs(PyTuple_GET_ITEM(entry, IS_WATCHED))) || PyObject_IsTrue(watched)) goto end;
  if (PyObject_SetAttr(PyTuple_GET_ITEM(table, OWNER), best_config_name, PyTuple_GET_ITEM(entry, CONFIG))) goto end;
  if ((has_heuristics || is_function) && !(named = by_name(table, PyTuple_GET_ITEM(entry, KNOWN), arguments))) goto end;
  if (has_heuristics && PyDict_SetItem(named, grid_name, grid)) goto end;
  if (!(results = results_of(heuristics, named))) goto end;
  if (!(found = looked_up(PyTuple_GET_ITEM(entry, BY_RESULTS), results))) goto end;
  if (is_function) {
    if (PyDict_Update(named, PyTuple_GET_ITEM(found, SUPPLIED))) goto end;
    if (!(grid = computed = PyObject_CallOneArg(grid, named))) goto end;
  }
  if (!read_grid(grid, lengths) || !(stream = PyObject_CallOneArg(current_stream, arguments->device))) goto end;
  if (run(launch_in(PyTuple_GET_ITEM(found, LAUNCH)), lengths, arguments->values, PyLong_AsVoidPtr(stream))) {
    compiled = Py_NewRef(PyTuple_GET_ITEM(found, COMPILED));
  }
end:
  Py_XDECREF(watched);
  Py_XDECREF(named);
  Py_XDECREF(results);
  Py_XDECREF(found);
  Py_XDECREF(computed);
  Py_XDECREF(stream);
  return compiled;
}

// launch(grid, *args, **kwargs), whose `self` is the kernel's table.
static PyObject *launch(PyObject *table, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  Arguments arguments;
  arguments.device = arguments.grid = NULL;
  PyObject *key = count ? key_of_launch(table, args, count, keywords, &arguments) : NULL;
  PyObject *entry = key ? looked_up(PyTuple_GET_ITEM(table, LAUNCHES), key) : NULL;
  PyObject *compiled = entry ? launch_entry(table, entry, arguments.grid, &arguments) : NULL;
  Py_XDECREF(arguments.device);
  Py_XDECREF(arguments.grid);
  Py_XDECREF(key);
  Py_XDECREF(entry);
  if (compiled || PyErr_Occurred()) return compiled;
  return PyObject_Vectorcall(PyTuple_GET_ITEM(table, PYTHON_PATH), args, count, keywords);
}

// launcher(table)
static PyObject *launcher(PyObject *module, PyObject *table) {
  static PyMethodDef definition = {"launch", (PyCFunction)launch, METH_FASTCALL | METH_KEYWORDS};
  return PyCFunction_New(&definition, table);
}

// launch_key(table, grid, *args, **kwargs), or None.
static PyObject *launch_key(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  Arguments arguments;
  arguments.device = arguments.grid = NULL;
  PyObject *key = key_of_launch(args[0], args + 1, count - 1, keywords, &arguments);
  Py_XDECREF(arguments.device);
  Py_XDECREF(arguments.grid);
  return key || PyErr_Occurred() ? key : Py_NewRef(Py_None);
}

// An operation

static int add_operand(Key *key, PyObject *value, PyObject *tensors) {
  DLTensor tensor;
  int64_t address;
  if (!has_space(key) || key->count >= MOST_ARGUMENTS) return 0;
  if (!is_plain_tensor(value)) {
    add_object(key, value);
    return !PyObject_TypeCheck(value, (PyTypeObject *)tensor_type) && !PyList_Check(value);
  }
  if (!add_tensor(key, value, &tensor, &address) || !address) return 0;
  add_lengths(key, tensor.shape, tensor.ndim);
  add_lengths(key, tensor.strides, tensor.ndim);
  PyObject *is_negated = PyObject_CallMethodNoArgs(value, is_neg_name);
  Py_XDECREF(is_negated);
  return is_negated == Py_False && !PyList_Append(tensors, value);
}

// call_key(args, kwargs, instance, settings, tensors) adds the call's tensors to that list. Or None, and an empty list.
static PyObject *call_key(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  Key key;
  key.used = key.count = 0;
  add_mode(&key);
  add_object(&key, args[2]);
  add_object(&key, args[3]);
  int is_known = 1;
  for (Py_ssize_t at = 0; is_known && at < PyTuple_GET_SIZE(args[0]); at++) {
    is_known = add_operand(&key, PyTuple_GET_ITEM(args[0], at), args[4]);
  }
  add_word(&key, PyTuple_GET_SIZE(args[0]));
  PyObject *name, *value;
  for (Py_ssize_t at = 0; is_known && PyDict_Next(args[1], &at, &name, &value);) {
    is_known = add_operand(&key, name, args[4]) && add_operand(&key, value, args[4]);
  }
  if (is_known) return finished(&key);
  return PyErr_Occurred() || PyList_SetSlice(args[4], 0, PY_SSIZE_T_MAX, NULL) ? NULL : Py_NewRef(Py_None);
}

// launch_all(launches, tensors, stream), for a tuple and a list. Returns how many it has launched.
static PyObject *launch_all(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  int64_t addresses[MOST_ARGUMENTS];
  DLTensor tensor;
  Py_ssize_t done = 0;
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(args[1]); at++) {
    if (at == MOST_ARGUMENTS || !read_tensor(PyList_GET_ITEM(args[1], at), &tensor, &addresses[at])) return PyLong_FromLong(0);
  }
  for (void *stream = PyLong_AsVoidPtr(args[2]); done < PyTuple_GET_SIZE(args[0]); done++) {
    Launch *launch = launch_in(PyTuple_GET_ITEM(args[0], done));
    if (!run(launch, launch->grid, addresses, stream)) break;
  }
  return PyLong_FromSsize_t(done);
}

// The module

// connect(address of cuLaunchKernelEx, DLPack's capsule, Tensor, Parameter, current_device, current_stream, is_deterministic)
static PyObject *connect_to(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!(dlpack = PyCapsule_GetPointer(args[1], "dlpack_exchange_api"))) return NULL;
  if (dlpack->header.version.major != DLPACK_MAJOR_VERSION || !dlpack->dltensor_from_py_object_no_sync) {
    return PyErr_Format(PyExc_ImportError, "torch has another DLPack interface than its header");
  }
  launch_kernel = PyLong_AsVoidPtr(args[0]);
  tensor_type = Py_NewRef(args[2]);
  parameter_type = Py_NewRef(args[3]);
  current_device = Py_NewRef(args[4]);
  current_stream = Py_NewRef(args[5]);
  is_deterministic = Py_NewRef(args[6]);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"connect", (PyCFunction)connect_to, METH_FASTCALL},
    {"launcher", launcher, METH_O},
    {"launch_key", (PyCFunction)launch_key, METH_FASTCALL | METH_KEYWORDS},
    {"call_key", (PyCFunction)call_key, METH_FASTCALL},
    {"launch_all", (PyCFunction)launch_all, METH_FASTCALL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tuner_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit_tuner_native(void) {
  grid_name = PyUnicode_InternFromString("grid");
  best_config_name = PyUnicode_InternFromString("best_config");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  return PyModule_Create(&definition);
}
