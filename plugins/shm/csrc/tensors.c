#include "tensors.h"

/* The parts of DLPack's binary interface, major version 1, that are used here. */
enum { DLPACK_MAJOR = 1, ON_CPU = 1 };
enum { SIGNED = 0, UNSIGNED = 1, FLOATING = 2, BRAIN_FLOATING = 4 };

struct description {
    char *data;
    int32_t device_type, device_index, dimensions;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct exchange_interface {
    uint32_t major, minor;
    void *earlier_version, *unused_functions[3];
    int (*describe)(PyObject *tensor, struct description *out);
};

/* In the order of the types in reductions.h. */
static const struct { uint8_t kind, bits; } TYPES[] = {
    {FLOATING, 32}, {FLOATING, 64}, {FLOATING, 16}, {BRAIN_FLOATING, 16}, {UNSIGNED, 8},
    {SIGNED, 8},    {SIGNED, 16},   {SIGNED, 32},   {SIGNED, 64},
};

static const struct exchange_interface *interface;
/* The class, and the methods for what a description leaves out. They are never released. */
static PyObject *tensor_class, *is_neg, *storage_offset, *untyped_storage, *storage_bytes;
static PyObject *op_names[OP_COUNT];

PyObject *use_torch(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *tensor, *storage, *ops;
    if (!PyArg_ParseTuple(arguments, "OOO!", &tensor, &storage, &PyTuple_Type, &ops)) return NULL;
    if (interface) Py_RETURN_TRUE;
    if (!PyObject_HasAttrString(tensor, "__dlpack_c_exchange_api__")) Py_RETURN_FALSE;
    PyObject *capsule = PyObject_GetAttrString(tensor, "__dlpack_c_exchange_api__");
    const struct exchange_interface *found =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (!found) return NULL;
    if (found->major != DLPACK_MAJOR || !found->describe) Py_RETURN_FALSE;
    if (!(is_neg = PyObject_GetAttrString(tensor, "is_neg")) ||
        !(storage_offset = PyObject_GetAttrString(tensor, "storage_offset")) ||
        !(untyped_storage = PyObject_GetAttrString(tensor, "untyped_storage")) ||
        !(storage_bytes = PyObject_GetAttrString(storage, "nbytes")))
        return NULL;
    for (int op = 0; op < OP_COUNT; op++)
        if (!(op_names[op] = PySequence_GetItem(ops, op))) return NULL;
    tensor_class = Py_NewRef(tensor);
    interface = found;
    Py_RETURN_TRUE;
}

int read_op(PyObject *name) {
    for (int op = 0; PyUnicode_CheckExact(name) && op < OP_COUNT; op++)
        if (name == op_names[op] || PyUnicode_Compare(name, op_names[op]) == 0) return op;
    return -1;
}

/* Calls a method that returns a count or a bool. Gives -1 after an exception. */
static Py_ssize_t ask(PyObject *method, PyObject *object) {
    PyObject *answer = PyObject_CallFunctionObjArgs(method, object, NULL);
    Py_ssize_t value = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return value;
}

static int type_of(const struct description *t) {
    for (int type = 0; type < (int)(sizeof TYPES / sizeof *TYPES); type++)
        if (TYPES[type].kind == t->kind && TYPES[type].bits == t->bits) return type;
    return -1;
}

/* The number of elements, or 0 if they are not contiguous. */
static size_t contiguous_elements(const struct description *t) {
    int64_t elements = 1;
    for (int dimension = t->dimensions - 1; dimension >= 0; dimension--) {
        int64_t length = t->shape[dimension];
        if (length != 1 && t->strides && t->strides[dimension] != elements) return 0;
        elements *= length;
    }
    return (size_t)elements;
}

/* A storage can be freed or shrunk under its tensors, as FSDP does, and DLPack does not notice. */
static bool storage_holds(PyObject *object, const char *data, size_t elements, size_t itemsize) {
    Py_ssize_t offset = ask(storage_offset, object);
    /* Under torch.func.functionalize, a storage has a size but no memory. */
    if (offset < 0 || (uintptr_t)data == (size_t)offset * itemsize) return false;
    PyObject *storage = PyObject_CallFunctionObjArgs(untyped_storage, object, NULL);
    Py_ssize_t bytes = storage ? ask(storage_bytes, storage) : -1;
    Py_XDECREF(storage);
    return bytes >= 0 && (size_t)bytes >= ((size_t)offset + elements) * itemsize;
}

bool read_plain_tensor(PyObject *object, struct plain_tensor *out) {
    struct description t;
    if ((PyObject *)Py_TYPE(object) != tensor_class) return false;
    if (interface->describe(object, &t) == 0) {
        size_t elements = contiguous_elements(&t), itemsize = t.bits / 8;
        if (t.device_type != ON_CPU || t.lanes != 1 || !t.data || !elements) return false;
        *out = (struct plain_tensor){t.data + t.byte_offset, elements * itemsize, type_of(&t)};
        if (out->type >= 0 && ask(is_neg, object) == 0 &&
            storage_holds(object, out->data, elements, itemsize))
            return true;
    }
    /* Sparse, nested and similar tensors cannot be described. */
    if (PyErr_ExceptionMatches(PyExc_RuntimeError) || PyErr_ExceptionMatches(PyExc_BufferError))
        PyErr_Clear();
    return false;
}
