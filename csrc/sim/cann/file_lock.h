#pragma once

#include <fcntl.h>

namespace npu::sim {

// Each process locks one byte of a shared file, which the kernel unlocks when that process ends.
inline struct flock lock_on(off_t byte) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = byte;
  lock.l_len = 1;
  return lock;
}

}  // namespace npu::sim
