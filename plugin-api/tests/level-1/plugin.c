// The net plugin `old`, which is built against the frozen header beside it, as a vendor's plugin of
// that release was. Every later release must load it and find that it conforms. It shares a memory
// file over a Unix socket.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "anyccl_plugin.h"

enum { UNGREETED = 256 };

typedef struct {
  int socket, count, ungreeted[UNGREETED];
} Listener;

typedef struct {
  int socket, accepted;
  void* memory;
  uint64_t bytes;
} Connection;

static _Thread_local char error_text[128];

static const char* last_error(void) { return error_text; }

static AnycclStatus fail(AnycclStatus status, const char* what) {
  snprintf(error_text, sizeof error_text, "%s: %m", what);
  return status;
}

static int open_socket(const AnycclAddress* address, struct sockaddr_un* name) {
  *name = (struct sockaddr_un){.sun_family = AF_UNIX, .sun_path = "\0anyccl-old-"};
  memcpy(name->sun_path + 12, address->bytes, 16);
  return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static void* wrap(int socket, int accepted) {
  Connection* connection = calloc(1, sizeof *connection);
  *connection = (Connection){.socket = socket, .accepted = accepted};
  return connection;
}

static AnycclStatus net_open(const AnycclHostTable* host, void** context) {
  *context = NULL;
  return ANYCCL_STATUS_OK;
}

static void net_close(void* context) {}

static AnycclStatus port_count(void* context, uint32_t* count) {
  *count = 1;
  return ANYCCL_STATUS_OK;
}

static AnycclStatus port_properties(void* context, uint32_t port, AnycclPortProperties* out) {
  *out = (AnycclPortProperties){
      .name = {"memory"}, .flags = ANYCCL_PORT_IS_LOCAL, .streams = 1, .speed = 1000000000};
  return ANYCCL_STATUS_OK;
}

static AnycclStatus net_listen(void* context, uint32_t port, const AnycclCredentials* credentials,
                               AnycclAddress* address, void** out) {
  struct sockaddr_un name;
  if (getrandom(address->bytes, 16, 0) != 16) return fail(ANYCCL_STATUS_FAILED, "getrandom");
  int socket = open_socket(address, &name);
  if (bind(socket, (struct sockaddr*)&name, sizeof name) || listen(socket, UNGREETED)) {
    close(socket);
    return fail(ANYCCL_STATUS_FAILED, "listen");
  }
  Listener* listener = *out = calloc(1, sizeof *listener);
  listener->socket = socket;
  return ANYCCL_STATUS_OK;
}

static void unlisten(void* context, void* handle) {
  Listener* listener = handle;
  while (listener->count > 0) close(listener->ungreeted[--listener->count]);
  close(listener->socket);
  free(listener);
}

static AnycclStatus net_connect(void* context, uint32_t port, const AnycclCredentials* credentials,
                                const AnycclAddress* address, const AnycclGreeting* greeting,
                                void** out) {
  struct sockaddr_un name;
  int socket = open_socket(address, &name);
  if (connect(socket, (struct sockaddr*)&name, sizeof name) ||
      send(socket, greeting, sizeof *greeting, MSG_NOSIGNAL) < 0) {
    close(socket);
    return fail(ANYCCL_STATUS_PEER_LOST, "connect");
  }
  *out = wrap(socket, 0);
  return ANYCCL_STATUS_OK;
}

static AnycclStatus established(void* context, void* connection) { return ANYCCL_STATUS_OK; }

static AnycclStatus net_accept(void* context, void* handle, AnycclGreeting* greeting, void** out) {
  Listener* listener = handle;
  int socket, flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
  while (listener->count < UNGREETED && (socket = accept4(listener->socket, 0, 0, flags)) >= 0)
    listener->ungreeted[listener->count++] = socket;
  for (int index = listener->count - 1; index >= 0; index--) {
    socket = listener->ungreeted[index];
    ssize_t length = recv(socket, greeting, sizeof *greeting, 0);
    if (length < 0 && errno == EAGAIN) continue;
    listener->ungreeted[index] = listener->ungreeted[--listener->count];
    if (length == sizeof *greeting) return *out = wrap(socket, 1), ANYCCL_STATUS_OK;
    close(socket);
  }
  return ANYCCL_STATUS_WOULD_BLOCK;
}

static void disconnect(void* context, void* handle) {
  Connection* connection = handle;
  if (connection->memory) munmap(connection->memory, connection->bytes);
  close(connection->socket);
  free(connection);
}

static AnycclStatus map(void* context, void* handle, uint64_t bytes, void** out) {
  Connection* connection = handle;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0}, byte = 0;
  struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1,
                           .msg_control = control, .msg_controllen = sizeof control};
  struct cmsghdr* header = CMSG_FIRSTHDR(&message);
  int file;
  if (connection->accepted) {
    ssize_t length = recvmsg(connection->socket, &message, MSG_CMSG_CLOEXEC);
    if (length < 0 && errno == EAGAIN) return ANYCCL_STATUS_WOULD_BLOCK;
    if (length != 1) return fail(ANYCCL_STATUS_PEER_LOST, "recvmsg");
    memcpy(&file, CMSG_DATA(header), sizeof file);
  } else {
    file = memfd_create("old", MFD_CLOEXEC);
    *header = (struct cmsghdr){CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &file, sizeof file);
    if (ftruncate(file, bytes) || sendmsg(connection->socket, &message, MSG_NOSIGNAL) != 1) {
      close(file);
      return fail(ANYCCL_STATUS_PEER_LOST, "sendmsg");
    }
  }
  void* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (memory == MAP_FAILED) return fail(ANYCCL_STATUS_FAILED, "mmap");
  *out = connection->memory = memory;
  connection->bytes = bytes;
  return ANYCCL_STATUS_OK;
}

static const AnycclMappingTable mapping = {map};
static const AnycclNetTable net = {net_open, net_close,   port_count,  port_properties, net_listen,
                                   unlisten, net_connect, established, net_accept,      disconnect,
                                   .mapping = &mapping};
static const AnycclPlugin plugin = {1, "1", last_error, .net = &net};

const AnycclPlugin* anyccl_plugin_old(uint32_t level) { return level >= 1 ? &plugin : NULL; }
