/* Reads a torch tensor without torch's headers, through DLPack's C exchange interface. */
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "reductions.h"

/* A tensor whose elements lie side by side in CPU memory that exists. */
struct plain_tensor {
    char *data;
    size_t bytes;
    int type;
};

/* Takes the classes Tensor and UntypedStorage, and the reductions' names in the order of `enum op`.
 * Returns whether this torch has the interface. */
PyObject *use_torch(PyObject *module, PyObject *arguments);

/* The reduction with this name, or -1. */
int read_op(PyObject *name);

/* False if `object` is anything else. An exception is then set only if the caller must raise it. */
bool read_plain_tensor(PyObject *object, struct plain_tensor *out);
