// Calls RCCL's one C++ function, so that the compiler and not a person spells its symbol.
#include <rccl/rccl.h>

#include <cassert>
#include <string>
#include <unordered_map>

using Dump = std::unordered_map<std::string, std::string>;
ncclResult_t ncclCommDump(ncclComm_t comm, Dump& map);

int main() {
  ncclComm_t comm;
  assert(ncclCommInitAll(&comm, 1, nullptr) == ncclSuccess);
  Dump dump = {{"earlier", "entry"}};
  assert(ncclCommDump(comm, dump) == ncclSuccess);
  // PyTorch's watchdog may abort while its flight recorder dumps.
  assert(ncclCommAbort(comm) == ncclSuccess);
  assert(ncclCommDump(comm, dump) == ncclSuccess);
  assert(dump == (Dump{{"earlier", "entry"}}));
}
