// Preloaded into a server, it makes each opening of a saved prefix take SLOW_DISK_MS.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern "C" int open64(const char* path, int flags, int mode) {
  if (strstr(path, ".lwkv")) usleep(1000 * atoi(getenv("SLOW_DISK_MS")));
  return reinterpret_cast<int (*)(const char*, int, int)>(dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}
