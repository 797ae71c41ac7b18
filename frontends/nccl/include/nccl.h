/* NCCL's C interface as anyccl provides it. Link with -lnccl.
 *
 * This header needs no GPU toolkit. It declares the calls that work; docs/training/nccl.md
 * describes them, and lists those that the library exports only to refuse them. Each call ncclX has
 * a twin pncclX, for profilers that define ncclX themselves.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs count on this header to bring in their GPU runtime's, so do that where there is one. */
#ifdef __has_include
#define ANYCCL_HAS_HEADER(name) __has_include(name)
#else
#define ANYCCL_HAS_HEADER(name) 0
#endif

#if defined(RCCL_H_) || defined(__HIP_PLATFORM_AMD__)
#if defined(__HIP_PLATFORM_AMD__) && ANYCCL_HAS_HEADER(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#else
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
#endif
typedef hipStream_t anycclStream_t;
typedef hipEvent_t anycclEvent_t;
#else
#if ANYCCL_HAS_HEADER(<cuda_runtime.h>)
#include <cuda_runtime.h>
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif
typedef cudaStream_t anycclStream_t;
typedef cudaEvent_t anycclEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define ANYCCL_CALL(name, parameters) \
  ncclResult_t name parameters;       \
  ncclResult_t p##name parameters

/* Versions and errors */

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
  ncclTimeout, /* Never returned: older programs do not know it. */
  ncclNumResults
} ncclResult_t;

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

ANYCCL_CALL(ncclGetVersion, (int* version));
const char* ncclGetErrorString(ncclResult_t result);
const char* pncclGetErrorString(ncclResult_t result);
/* The process's last error, whatever comm is. The text lasts until this thread asks again. */
const char* ncclGetLastError(ncclComm_t comm);
const char* pncclGetLastError(ncclComm_t comm);

/* Making and ending communicators */

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f
#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 0x01
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

typedef enum {
  ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
  ncclHostCftEnable = 1,
  ncclHostCftDisable,
  ncclHostCftFallback
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport,
  ncclNvlsHostModeDisableSymmetricMultimem,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned magic, version;
  /* With 0, a call that would wait for a peer returns ncclInProgress instead. */
  int blocking;
  /* commName shows in `anyccl status`. The rest tunes NCCL's own code, and has no effect here. */
  int cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
  int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit;
  int numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define ANYCCL_UNSET_2 NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT
#define ANYCCL_UNSET_4 ANYCCL_UNSET_2, ANYCCL_UNSET_2
#define NCCL_CONFIG_INITIALIZER                                                                 \
  {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, ANYCCL_UNSET_4, NULL,               \
   ANYCCL_UNSET_2, NULL, ANYCCL_UNSET_4, ANYCCL_UNSET_4, ANYCCL_UNSET_4, ANYCCL_UNSET_2,        \
   NCCL_CONFIG_UNDEF_INT}

/* One rank makes an id and hands it to the others. Its process must live until all have joined. */
ANYCCL_CALL(ncclGetUniqueId, (ncclUniqueId* uniqueId));
/* These join on the calling thread's current device, and wait for all ranks. */
ANYCCL_CALL(ncclCommInitRank, (ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank));
ANYCCL_CALL(ncclCommInitRankConfig, (ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                     ncclConfig_t* config));
ANYCCL_CALL(ncclCommInitRankScalable, (ncclComm_t* comm, int nranks, int rank, int nId,
                                       ncclUniqueId* commIds, ncclConfig_t* config));
/* Makes all ndev ranks in this process. Without a list, rank i is on GPU i. */
ANYCCL_CALL(ncclCommInitAll, (ncclComm_t* comm, int ndev, const int* devlist));
/* Every rank calls this. Those of one color form a communicator, in the order of their keys. */
ANYCCL_CALL(ncclCommSplit, (ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                            ncclConfig_t* config));
/* Ends the rank's work, and keeps the communicator to split, shrink or destroy. */
ANYCCL_CALL(ncclCommRevoke, (ncclComm_t comm, int revokeFlags));
ANYCCL_CALL(ncclCommSuspend, (ncclComm_t comm, int flags));
ANYCCL_CALL(ncclCommResume, (ncclComm_t comm));
/* Every rank but the excluded calls this, also after a failure. NCCL_SHRINK_ABORT revokes first. */
ANYCCL_CALL(ncclCommShrink, (ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                             ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags));
/* One rank makes the id for a grow, and hands it to the new ranks. */
ANYCCL_CALL(ncclCommGetUniqueId, (ncclComm_t comm, ncclUniqueId* uniqueId));
/* Old ranks pass comm and rank -1, and keep their numbers. New ones pass NULL, id and rank. */
ANYCCL_CALL(ncclCommGrow, (ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank,
                           ncclComm_t* newcomm, ncclConfig_t* config));
/* Waits until the rank's work is done and sent, and takes no more. */
ANYCCL_CALL(ncclCommFinalize, (ncclComm_t comm));
/* Finalizes if need be, and frees. */
ANYCCL_CALL(ncclCommDestroy, (ncclComm_t comm));
/* Ends the rank's work wherever it stands, and frees. Any thread may call it at any time. */
ANYCCL_CALL(ncclCommAbort, (ncclComm_t comm));

/* Asking about a communicator */

typedef enum {
  ncclStatGpuMemSuspend,
  ncclStatGpuMemSuspended,
  ncclStatGpuMemPersist,
  ncclStatGpuMemTotal
} ncclCommMemStat_t;

typedef struct ncclCommProperties {
  size_t size;
  unsigned magic, version;
  int rank, nRanks, cudaDev, nvmlDev;
  /* These describe the device-side calls, and are all zero but for hostRmaSupport. */
  bool deviceApiSupport, multimemSupport;
  int ginType, nLsaTeams;
  bool hostRmaSupport;
  int railedGinType;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER \
  {sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

ANYCCL_CALL(ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* asyncError));
ANYCCL_CALL(ncclCommCount, (const ncclComm_t comm, int* count));
ANYCCL_CALL(ncclCommUserRank, (const ncclComm_t comm, int* rank));
ANYCCL_CALL(ncclCommCuDevice, (const ncclComm_t comm, int* device));
ANYCCL_CALL(ncclCommMemStats, (ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value));
ANYCCL_CALL(ncclCommQueryProperties, (ncclComm_t comm, ncclCommProperties_t* props));
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t pncclTeamWorld(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int pncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);

/* Memory */

typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

/* Memory of the calling thread's current device. */
ANYCCL_CALL(ncclMemAlloc, (void** ptr, size_t size));
ANYCCL_CALL(ncclMemFree, (void* ptr));
/* No buffer needs registering, but large calls then copy less. */
ANYCCL_CALL(ncclCommRegister, (const ncclComm_t comm, void* buff, size_t size, void** handle));
ANYCCL_CALL(ncclCommDeregister, (const ncclComm_t comm, void* handle));
/* All ranks register their windows in the same order. Without hostRmaSupport, each is NULL. */
ANYCCL_CALL(ncclCommWindowRegister, (ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                     int winFlags));
ANYCCL_CALL(ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t win));
ANYCCL_CALL(ncclWinGetUserPtr, (ncclComm_t comm, ncclWindow_t win, void** outUserPtr));

/* Types and operators */

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum,
  ncclProd,
  ncclMax,
  ncclMin,
  ncclAvg,
  ncclNumOps,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum {
  ncclScalarDevice,       /* Read from device memory each time a call runs. */
  ncclScalarHostImmediate /* Read from host memory when the operator is made. */
} ncclScalarResidence_t;

/* A sum in which this rank's input is first multiplied by this rank's scalar. */
ANYCCL_CALL(ncclRedOpCreatePreMulSum, (ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                       ncclScalarResidence_t residence, ncclComm_t comm));
ANYCCL_CALL(ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm));

/* Communication
 *
 * A GPU rank's call is enqueued on the stream. A CPU rank passes host pointers and a NULL stream,
 * and its call has run when it returns. Counts are in elements.
 */

typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId, optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned magic, version;
  ncclConfigExt_t* ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
  anycclEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                            \
  {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NULL, ANYCCL_UNSET_4, NULL, 1, \
   NCCL_CONFIG_UNDEF_INT, 0, NULL}

/* Declares ncclX(sendbuff, recvbuff, count, ..., comm, stream), and ncclXConfig with one more. */
#define ANYCCL_COLLECTIVE(name, ...)                                                          \
  ANYCCL_CALL(name, (const void* sendbuff, void* recvbuff, size_t count, __VA_ARGS__,         \
                     ncclComm_t comm, anycclStream_t stream));                                \
  ANYCCL_CALL(name##Config, (const void* sendbuff, void* recvbuff, size_t count, __VA_ARGS__, \
                             ncclComm_t comm, anycclStream_t stream,                          \
                             const ncclCollConfig_t* config))

/* Both buffers hold count elements. In place, they are the same. */
ANYCCL_COLLECTIVE(ncclAllReduce, ncclDataType_t datatype, ncclRedOp_t op);
ANYCCL_COLLECTIVE(ncclReduce, ncclDataType_t datatype, ncclRedOp_t op, int root);
ANYCCL_COLLECTIVE(ncclBroadcast, ncclDataType_t datatype, int root);
/* sendbuff holds count elements for each rank. In place, recvbuff is this rank's part of it. */
ANYCCL_COLLECTIVE(ncclReduceScatter, ncclDataType_t datatype, ncclRedOp_t op);
ANYCCL_COLLECTIVE(ncclScatter, ncclDataType_t datatype, int root);
/* recvbuff holds count elements for each rank. In place, sendbuff is this rank's part of it. */
ANYCCL_COLLECTIVE(ncclAllGather, ncclDataType_t datatype);
ANYCCL_COLLECTIVE(ncclGather, ncclDataType_t datatype, int root);
/* Both buffers hold count elements for each rank. */
ANYCCL_COLLECTIVE(ncclAlltoAll, ncclDataType_t datatype);

ANYCCL_CALL(ncclBcast, (void* buff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, anycclStream_t stream));
/* Sends and receives that depend on each other must be in one group. */
ANYCCL_CALL(ncclSend, (const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, anycclStream_t stream));
ANYCCL_CALL(ncclRecv, (void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, anycclStream_t stream));

/* One-sided calls
 *
 * A put signals its target, whose window has the data once a wait has taken that signal.
 */

typedef struct {
  int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

ANYCCL_CALL(ncclPutSignal, (const void* localbuff, size_t count, ncclDataType_t datatype, int peer,
                            ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                            unsigned flags, ncclComm_t comm, anycclStream_t stream));
ANYCCL_CALL(ncclSignal, (int peer, int sigIdx, int ctx, unsigned flags, ncclComm_t comm,
                         anycclStream_t stream));
ANYCCL_CALL(ncclWaitSignal, (int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm,
                             anycclStream_t stream));

/* Groups
 *
 * A thread's calls between a start and its end are launched together by the outermost end.
 */

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned magic, version;
  float estimatedTime; /* In microseconds. */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
  {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

ANYCCL_CALL(ncclGroupStart, (void));
ANYCCL_CALL(ncclGroupEnd, (void));
/* Ends the group without running its calls, and predicts how long they would have taken. */
ANYCCL_CALL(ncclGroupSimulateEnd, (ncclSimInfo_t* simInfo));

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  int mode;
  const char* psk; /* Text that all ranks share. It is copied. */
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
  {sizeof(ncclEncryptionConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL}

/* Encrypts the TCP data of the ids and communicators that are made from now on. */
ANYCCL_CALL(ncclSetEncryption, (const ncclEncryptionConfig_t* config));

/* Settings
 *
 * A key is an ANYCCL_* variable, or an NCCL_* variable that anyccl reads. Text that a call returns
 * lasts until the thread makes that call again.
 */

typedef struct ncclParamHandle* ncclParamHandle_t;

ANYCCL_CALL(ncclParamGetAllParameterKeys, (const char*** table, int* tableLen));
ANYCCL_CALL(ncclParamGetParameter, (const char* key, const char** value, int* valueLen));
ANYCCL_CALL(ncclParamBind, (ncclParamHandle_t* out, const char* key));
ANYCCL_CALL(ncclParamGetStr, (ncclParamHandle_t h, const char** out));
/* Copies the text, with its terminator. */
ANYCCL_CALL(ncclParamGet, (ncclParamHandle_t h, void* out, int maxLen, int* len));
/* These need a value that is a whole number or a size, and that fits. */
ANYCCL_CALL(ncclParamGetI8, (ncclParamHandle_t h, int8_t* out));
ANYCCL_CALL(ncclParamGetI16, (ncclParamHandle_t h, int16_t* out));
ANYCCL_CALL(ncclParamGetI32, (ncclParamHandle_t h, int32_t* out));
ANYCCL_CALL(ncclParamGetI64, (ncclParamHandle_t h, int64_t* out));
ANYCCL_CALL(ncclParamGetU8, (ncclParamHandle_t h, uint8_t* out));
ANYCCL_CALL(ncclParamGetU16, (ncclParamHandle_t h, uint16_t* out));
ANYCCL_CALL(ncclParamGetU32, (ncclParamHandle_t h, uint32_t* out));
ANYCCL_CALL(ncclParamGetU64, (ncclParamHandle_t h, uint64_t* out));
/* Prints each setting, with its value and origin, to standard output. */
void ncclParamDumpAll(void);
void pncclParamDumpAll(void);

/* Only anyccl has this. The calling thread's later communicators and ncclMemAlloc use the
 * application's context, such as a cl_context or a pointer to a sycl::context, and fail if the
 * device plugin takes none. It must be live while it is set, and no other context may later be
 * given at its address. NULL goes back to the plugin's own.
 */
void anycclSetDeviceContext(void* context);

#ifdef __cplusplus
}
#endif

#endif
