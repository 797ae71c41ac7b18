// As much of NCCL's network plugin interface as plugin.c needs, for the version in VERSION.

#include <stddef.h>
#include <stdint.h>

typedef enum { ncclSuccess, ncclSystemError = 2 } ncclResult_t;
typedef enum { NCCL_LOG_WARN = 2, NCCL_LOG_INFO } ncclDebugLogLevel;
typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel, unsigned long, const char *, int, const char *,
                                  ...);
typedef void *ncclProfilerCallback_t;
typedef struct DeviceHandle ncclNetDeviceHandle_v7_t;

enum { NCCL_PTR_HOST = 1, NCCL_PTR_CUDA = 2, NCCL_PTR_DMABUF = 4 };
enum { NCCL_NET_MAX_REQUESTS = VERSION == 6 ? 8 : 32 };

typedef struct {
  int trafficClass;
} VERSIONED(ncclNetCommConfig_v, _t);

typedef struct {
  char *name, *pciPath;
  uint64_t guid;
  int ptrSupport;
#if VERSION >= 8
  int regIsGlobal;
#endif
#if VERSION >= 9
  int forceFlush;
#endif
  int speed, port;
  float latency;
  int maxComms, maxRecvs;
#if VERSION >= 7
  int netDeviceType, netDeviceVersion;
#endif
#if VERSION >= 9
  int vProps[VERSION >= 12 ? 9 : 5];
  size_t maxP2pBytes, maxCollBytes;
#endif
#if VERSION >= 11
  int more[2];
#endif
} VERSIONED(ncclNetProperties_v, _t);

typedef struct {
  const char *name;
  void *init, *devices, *getProperties, *listen, *connect, *accept, *regMr, *regMrDmaBuf, *deregMr;
  void *isend, *irecv, *iflush, *test, *closeSend, *closeRecv, *closeListen;
#if VERSION >= 7
  void *getDeviceMr, *irecvConsumed, *more[3];
#endif
} VERSIONED(ncclNet_v, _t);
