// copy_: a transfer of plain bytes, with conversions before or after it.
#include <ATen/ops/empty.h>

#include "sim/torch/kernel/kernel.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

bool same_form(const at::Tensor& left, const at::Tensor& right) {
  return left.dtype() == right.dtype() && left.sizes() == right.sizes();
}

at::Tensor empty_in_form_of(const at::Tensor& form, c10::Device device) {
  return at::empty(form.sizes(), form.options().device(device));
}

at::Tensor plain_in_form_of(const at::Tensor& form, const at::Tensor& source) {
  return is_plain(source) && same_form(form, source)
             ? source
             : empty_in_form_of(form, source.device()).copy_(source);
}

}  // namespace

at::Tensor& copy_into(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  TORCH_CHECK(!to._is_zerotensor(), "ZeroTensors are immutable. Clone the tensor to write to it.");
  if (from._is_zerotensor()) {
    return to.zero_();
  }
  const bool direct = is_plain(to) && is_plain(from) && same_form(to, from);
  if (to.is_privateuseone() && from.is_privateuseone() &&
      (to.device() == from.device() || !direct)) {
    copy_on_host(to, from);
    return to;
  }
  // The NPU's side has the last word on the dtype, since the host converts.
  const at::Tensor source = to.is_cpu() ? plain_in_form_of(from, from) : plain_in_form_of(to, from);
  const bool staged = !is_plain(to) || !same_form(to, source);
  const at::Tensor target = staged ? empty_in_form_of(source, to.device()) : to;
  if (source.numel() > 0) {
    lane().transfer(target, source, non_blocking && !staged);
  }
  return staged ? const_cast<at::Tensor&>(to.copy_(target)) : to;
}

}  // namespace npu::device
