/* The Python side of the C code. _native.pyi describes it. */
#include "tensors.h" /* Python.h must come first. */

#include <pthread.h>

#include "group.h"

/* Admits one call at a time to the slots, or to one end of a ring. */
struct gate {
    pthread_mutex_t mutex;
    /* Set after a failed call, when this member's counts no longer match the other members'. */
    bool out_of_step;
};

typedef struct {
    PyObject_HEAD
    /* For collectives, for sends to each member, and for receives from each. */
    struct gate collectives, sends[MOST_MEMBERS], receives[MOST_MEMBERS];
    struct group group;
    Py_buffer memory;
    PyObject *errors;
    bool oversubscribed;
} Member;

/* A call, with what it needs to take the GIL back while it waits. */
struct python_call {
    struct call call;
    Member *member;
    struct gate *gate;
    PyThreadState *thread;
};

static void raise_instance(PyObject *error) {
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

static bool gives_up(struct waiter *waiter, int member, bool overdue, struct counter *counter,
                     uint32_t target) {
    struct python_call *self = (struct python_call *)waiter;
    PyEval_RestoreThread(self->thread);
    if (PyErr_CheckSignals() == 0) {
        PyObject *error =
            PyObject_CallMethod(self->member->errors, "obstacle", "ii", member, overdue);
        /* It is no error if the member did its part and then left since the last check. */
        if (error == Py_None || has_reached(counter, target)) Py_XDECREF(error);
        else raise_instance(error);
    }
    bool failed = PyErr_Occurred() != NULL;
    self->thread = PyEval_SaveThread();
    return failed;
}

/* Releases the GIL and takes the gate, or sets an exception. */
static bool begin(struct python_call *self, Member *member, struct gate *gate, double timeout) {
    struct call call = {.waiter = {timeout, 0, member->oversubscribed, gives_up},
                        .group = &member->group};
    *self = (struct python_call){call, member, gate, PyEval_SaveThread()};
    bool nested = pthread_mutex_lock(&gate->mutex) != 0;
    if (!nested && !gate->out_of_step) return true;
    if (!nested) pthread_mutex_unlock(&gate->mutex);
    PyEval_RestoreThread(self->thread);
    PyErr_SetString(PyExc_RuntimeError,
                    nested ? "a signal handler used the group in the middle of another call"
                           : "an earlier call on the group failed");
    return false;
}

static PyObject *signatures_of(const struct group *group) {
    PyObject *signatures = PyList_New(group->size);
    for (int member = 0; signatures && member < group->size; member++) {
        struct signature sig = last_signature(group, member);
        PyObject *row = Py_BuildValue("iKiii", sig.operation, (unsigned long long)sig.bytes,
                                      sig.root, sig.type, sig.op);
        if (!row || PyList_SetItem(signatures, member, row) < 0) Py_CLEAR(signatures);
    }
    return signatures;
}

static PyObject *finish(struct python_call *self, enum outcome outcome) {
    const struct call *call = &self->call;
    PyObject *errors = self->member->errors;
    self->gate->out_of_step = outcome != DONE;
    pthread_mutex_unlock(&self->gate->mutex);
    PyEval_RestoreThread(self->thread);
    if (outcome == DONE) Py_RETURN_NONE;
    if (outcome == SIGNATURES_DIFFER)
        raise_instance(
            PyObject_CallMethod(errors, "different_calls", "(N)", signatures_of(call->group)));
    if (outcome == SIZES_DIFFER)
        raise_instance(PyObject_CallMethod(errors, "different_sizes", "iiKK", call->sender,
                                           call->receiver, (unsigned long long)call->sent,
                                           (unsigned long long)call->expected));
    return NULL;
}

static PyObject *value_error(const char *message) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

/* Reads some integers and then a timeout, more quickly than PyArg_ParseTuple. */
static bool read_arguments(PyObject *const *given, Py_ssize_t count, int integers, long *out,
                           double *timeout) {
    if (count != integers + 1) return value_error("wrong number of arguments");
    for (int i = 0; i < integers; i++) out[i] = PyLong_AsLong(given[i]);
    *timeout = PyFloat_AsDouble(given[integers]);
    return !PyErr_Occurred();
}

static PyObject *member_collective(Member *self, PyObject *const *given, Py_ssize_t count) {
    long values[6];
    double timeout;
    if (!read_arguments(given, count, 6, values, &timeout)) return NULL;
    long operation = values[0], reduction = values[2];
    long root = values[operation == BROADCAST ? 4 : 1];
    char *out = (char *)values[3], *in = (char *)values[4];
    struct signature sig = {(uint64_t)values[5], (int32_t)operation, (int32_t)root, -1, -1};
    bool reduces = sig.operation == ALL_REDUCE || sig.operation == REDUCE ||
                   sig.operation == REDUCE_SCATTER;
    if (reduces) sig.type = (int32_t)(reduction / OP_COUNT), sig.op = reduction % OP_COUNT;
    if (reduces && !is_valid((struct reduction){sig.type, sig.op}, sig.bytes))
        return value_error("no such reduction");
    bool rooted = operation == BROADCAST || operation == SCATTER;
    if (root < (rooted ? 0 : EVERY_MEMBER) || root >= self->group.size)
        return value_error("no such root");
    bool is_root = root == self->group.rank;
    bool has_out = operation != BARRIER && (operation != GATHER || is_root);
    bool has_in = operation >= ALL_GATHER && (operation != SCATTER || is_root);
    if ((has_out && !out) || (has_in && !in)) return value_error("a tensor has no memory");

    struct python_call python;
    if (!begin(&python, self, &self->collectives, timeout)) return NULL;
    struct call *call = &python.call;
    switch (sig.operation) {
    case BROADCAST: return finish(&python, broadcast(call, sig, out));
    case ALL_REDUCE:
    case REDUCE: return finish(&python, reduce(call, sig, out));
    case ALL_GATHER:
    case GATHER: return finish(&python, gather(call, sig, out, in));
    case REDUCE_SCATTER: return finish(&python, reduce_scatter(call, sig, out, in));
    case SCATTER: return finish(&python, scatter(call, sig, out, in));
    default: return finish(&python, barrier(call, sig));
    }
}

static PyObject *member_try_all_reduce(Member *self, PyObject *const *given, Py_ssize_t count) {
    if (count != 3) return value_error("wrong number of arguments");
    int op = read_op(given[1]);
    double timeout = PyFloat_AsDouble(given[2]);
    struct plain_tensor t;
    if (PyErr_Occurred() || !read_plain_tensor(given[0], &t) ||
        !is_valid((struct reduction){t.type, op}, t.bytes))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    struct signature sig = {t.bytes, ALL_REDUCE, EVERY_MEMBER, t.type, op};
    struct python_call python;
    if (!begin(&python, self, &self->collectives, timeout)) return NULL;
    PyObject *none = finish(&python, reduce(&python.call, sig, t.data));
    Py_XDECREF(none);
    return none ? Py_NewRef(Py_True) : NULL;
}

static bool read_sizes(PyObject *list, int members, uint64_t itemsize, uint64_t *out) {
    if (PyList_Size(list) != members) return value_error("there must be a count for each member");
    for (int i = 0; i < members; i++) out[i] = itemsize * PyLong_AsSize_t(PyList_GetItem(list, i));
    return !PyErr_Occurred();
}

static PyObject *member_all_to_all(Member *self, PyObject *arguments) {
    long out, in, itemsize;
    PyObject *out_counts, *in_counts;
    double timeout;
    uint64_t out_bytes[MOST_MEMBERS], in_bytes[MOST_MEMBERS];
    if (!PyArg_ParseTuple(arguments, "llOOld", &out, &in, &out_counts, &in_counts, &itemsize,
                          &timeout) ||
        !read_sizes(out_counts, self->group.size, (uint64_t)itemsize, out_bytes) ||
        !read_sizes(in_counts, self->group.size, (uint64_t)itemsize, in_bytes))
        return NULL;
    struct python_call python;
    if (!begin(&python, self, &self->collectives, timeout)) return NULL;
    return finish(&python, all_to_all(&python.call, (char *)out, (char *)in, out_bytes, in_bytes));
}

static PyObject *member_message(Member *self, PyObject *const *given, Py_ssize_t count) {
    long values[4];
    double timeout;
    if (!read_arguments(given, count, 4, values, &timeout)) return NULL;
    char *data = (char *)values[1];
    size_t bytes = (size_t)values[2];
    long peer = values[3];
    if (peer < 0 || peer >= self->group.size || peer == self->group.rank)
        return value_error("no such peer");
    if (bytes && !data) return value_error("a tensor has no memory");
    struct python_call python;
    if (!begin(&python, self, &(values[0] ? self->sends : self->receives)[peer], timeout))
        return NULL;
    return finish(&python, values[0] ? send_message(&python.call, data, bytes, (int)peer)
                                     : receive_message(&python.call, data, bytes, (int)peer));
}

static void open_gates(Member *self) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_ERRORCHECK); /* Relocking is an error. */
    pthread_mutex_init(&self->collectives.mutex, &kind);
    for (int peer = 0; peer < self->group.size; peer++) {
        pthread_mutex_init(&self->sends[peer].mutex, &kind);
        pthread_mutex_init(&self->receives[peer].mutex, &kind);
    }
    pthread_mutexattr_destroy(&kind);
}

static PyObject *member_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    int rank, size, oversubscribed;
    PyObject *errors;
    Member *self = (Member *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (PyArg_ParseTuple(arguments, "w*iipO", &self->memory, &rank, &size, &oversubscribed,
                         &errors)) {
        if (0 <= rank && rank < size && size <= MOST_MEMBERS &&
            (uintptr_t)self->memory.buf % _Alignof(struct counter) == 0 &&
            (size_t)self->memory.len >= lay_out(NULL, rank, size).total_bytes) {
            self->group = lay_out(self->memory.buf, rank, size);
            self->oversubscribed = oversubscribed;
            open_gates(self);
            self->errors = Py_NewRef(errors);
            return (PyObject *)self;
        }
    }
    Py_DECREF(self);
    return value_error("the memory does not fit such a group");
}

static void member_dealloc(Member *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyBuffer_Release(&self->memory);
    Py_XDECREF(self->errors);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *bytes_needed(PyObject *module, PyObject *argument) {
    (void)module;
    long size = PyLong_AsLong(argument);
    if (size < 1 || size > MOST_MEMBERS) return value_error("no such size of a group");
    return PyLong_FromSize_t(lay_out(NULL, 0, (int)size).total_bytes);
}

static PyObject *use_loops(PyObject *module, PyObject *portable) {
    (void)module;
    return PyUnicode_FromString(choose_loops(portable == Py_True));
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

static PyMethodDef member_methods[] = {
    METHOD("collective", member_collective, METH_FASTCALL),
    METHOD("try_all_reduce", member_try_all_reduce, METH_FASTCALL),
    METHOD("all_to_all", member_all_to_all, METH_VARARGS),
    METHOD("message", member_message, METH_FASTCALL),
    {0},
};
static PyType_Slot member_slots[] = {
    {Py_tp_new, member_new}, {Py_tp_dealloc, member_dealloc}, {Py_tp_methods, member_methods}, {0},
};
static PyType_Spec member_spec = {
    "meshcore_shm._native.Member", sizeof(Member), 0, Py_TPFLAGS_DEFAULT, member_slots,
};
static PyMethodDef functions[] = {
    METHOD("bytes_needed", bytes_needed, METH_O),
    METHOD("use_loops", use_loops, METH_O),
    METHOD("use_torch", use_torch, METH_VARARGS),
    {0},
};
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "meshcore_shm._native", .m_size = -1, .m_methods = functions,
};

__attribute__((visibility("default"))) PyObject *PyInit__native(void) {
    choose_loops(false);
    PyObject *module = PyModule_Create(&definition), *type = PyType_FromSpec(&member_spec);
    if (module && (PyModule_AddObjectRef(module, "Member", type) < 0 ||
                   PyModule_AddIntConstant(module, "MOST_MEMBERS", MOST_MEMBERS) < 0))
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
