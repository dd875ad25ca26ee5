// The test device's collective library. Like NCCL's, its calls take addresses and a stream.
//
// Each returns 0 or an errno. A send ends only once it is received, and a kernel whose peer is
// gone waits until its communicator is aborted.
#pragma once

#include <cstddef>
#include <cstdint>

struct AcmeComm;
enum AcmeType { acmeUint8, acmeInt32, acmeInt64, acmeBfloat16, acmeFloat32 };
enum AcmeOp { acmeSum, acmeProd, acmeMin, acmeMax };

extern "C" {
// `id` has room for 64 bytes.
int acmeGetUniqueId(char* id);
int acmeCommInitRank(AcmeComm** comm, int size, const char* id, int rank);
int acmeCommGetAsyncError(AcmeComm* comm);
int acmeCommAbort(AcmeComm* comm);
int acmeCommDestroy(AcmeComm* comm);

int acmeGroupStart();
int acmeGroupEnd();
int acmeSend(const void* data, size_t bytes, int peer, AcmeComm* comm, int64_t stream);
int acmeRecv(void* data, size_t bytes, int peer, AcmeComm* comm, int64_t stream);
int acmeAllGather(const void* in, void* out, size_t bytes, AcmeComm* comm, int64_t stream);
int acmeAllReduce(const void* in, void* out, size_t count, int type, int op, AcmeComm* comm, int64_t stream);
}
