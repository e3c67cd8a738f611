// Carries a batch by HCCL: each device's thread walks the same steps and enqueues its own part.
#include <algorithm>
#include <atomic>

#include "core/comm/communicators.h"
#include "core/comm/transports.h"
#include "core/comm/workers.h"
#include "core/context.h"

namespace npu::core::comm {
namespace {

// A rank that is still inside one call after this long is waiting for the one that failed.
constexpr std::chrono::milliseconds kPatience{250};

// One device's part. What is only moved goes as bytes, so that HCCL's list of types is no limit.
class Rank {
 public:
  Rank(const Batch& batch, const Lease& lease, size_t place, const Stream& stream,
       const std::atomic<bool>& cancelled)
      : batch_(batch),
        lease_(lease),
        place_(place),
        communicator_(lease.handle(stream.device)),
        stream_(stream.handle),
        cancelled_(cancelled) {}

  void operator()(const LocalCopy& step) const {
    if (step.place == place_) {
      enqueue(step, stream_);
    }
  }

  void operator()(const Transfer& step) const {
    in_chunks(step.bytes, 1, [&](size_t offset, uint64_t count) {
      if (step.source == place_) {
        NPU_CALL(HcclSend, at(step.from, offset), count, cann::kInt8, rank_of(step.target),
                 communicator_, stream_);
      } else if (step.target == place_) {
        NPU_CALL(HcclRecv, at(step.to, offset), count, cann::kInt8, rank_of(step.source),
                 communicator_, stream_);
      }
    });
  }

  void operator()(const Broadcast& step) const {
    in_chunks(step.bytes, 1, [&](size_t offset, uint64_t count) {
      NPU_CALL(HcclBroadcast, at(step.buffers[place_], offset), count, cann::kInt8,
               rank_of(step.root), communicator_, stream_);
    });
  }

  void operator()(const Scatter& step) const {
    if (cancelled_) {
      return;
    }
    void* from = step.root == place_ ? step.from : nullptr;
    NPU_CALL(HcclScatter, from, at(step.pieces[place_], 0), uint64_t{step.bytes_each}, cann::kInt8,
             rank_of(step.root), communicator_, stream_);
  }

  void operator()(const Sum& step) const {
    in_chunks(step.bytes, element_size(step.type), [&](size_t offset, uint64_t count) {
      NPU_CALL(HcclReduce, at(step.inputs[place_], offset), at(step.outputs[place_], offset), count,
               step.type, cann::kSum, rank_of(step.root), communicator_, stream_);
    });
  }

  void operator()(const AllGather& step) const {
    if (!cancelled_) {
      NPU_CALL(HcclAllGather, at(step.inputs[place_], 0), at(step.outputs[place_], 0),
               uint64_t{step.bytes_each}, cann::kInt8, communicator_, stream_);
    }
  }

  void operator()(const ReduceScatter& step) const {
    if (!cancelled_) {
      NPU_CALL(HcclReduceScatter, at(step.inputs[place_], 0), at(step.outputs[place_], 0),
               uint64_t{step.bytes_each / element_size(step.type)}, step.type, cann::kSum,
               communicator_, stream_);
    }
  }

 private:
  static void* at(Address address, size_t offset) { return address + offset; }

  uint32_t rank_of(size_t place) const { return lease_.rank(batch_.devices()[place]); }

  template <typename Call>
  void in_chunks(size_t bytes, size_t element, const Call& call) const {
    const size_t longest = batch_.max_count() * element;
    for (size_t offset = 0; offset < bytes && !cancelled_; offset += longest) {
      call(offset, std::min(bytes - offset, longest) / element);
    }
  }

  const Batch& batch_;
  const Lease& lease_;
  size_t place_;
  cann::CommHandle communicator_;
  cann::StreamHandle stream_;
  const std::atomic<bool>& cancelled_;
};

void check_earlier_work(Lease& lease, int device) {
  cann::HcclStatus status = cann::kHcclSuccess;
  if (cann::table().HcclGetCommAsyncError != nullptr) {
    NPU_CALL(HcclGetCommAsyncError, lease.handle(device), &status);
  }
  if (status != cann::kHcclSuccess) {
    const cann::Error error = lease.poison({status, "HCCL reports code " + std::to_string(status)});
    lease.abort();
    throw cann::Error(error);
  }
}

cann::Error as_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const cann::Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {cann::kHcclInternal, error.what()};
  }
}

}  // namespace

void run_on_hccl(const Batch& batch, const std::vector<Stream>& streams) {
  Round::prepare(batch.devices());
  Lease lease(batch.devices());
  for (const Stream& stream : streams) {
    check_earlier_work(lease, stream.device);
    // A device runs one collective at a time, whichever streams they come from.
    if (Tail& tail = lease.tail(stream.device); tail.stream != stream.handle) {
      tail.event.block(stream);
    }
  }

  // Up to here a failure has left nothing behind. From here on, ranks wait for one another.
  std::atomic<bool> cancelled = false;
  Round round(batch.devices(), [&](size_t place) {
    const Stream& stream = streams[place];
    const Rank rank(batch, lease, place, stream, cancelled);
    for (const Step& step : batch.steps()) {
      std::visit(rank, step);
    }
    Tail& tail = lease.tail(stream.device);
    tail.event.record(stream);
    tail.stream = stream.handle;
  });
  if (const std::exception_ptr failure = round.first_failure()) {
    cancelled = true;
    const cann::Error error = lease.poison(as_error(failure));
    while (!round.ends_within(kPatience)) {
      lease.abort();
    }
    lease.abort();
    throw cann::Error(error);
  }
}

}  // namespace npu::core::comm
