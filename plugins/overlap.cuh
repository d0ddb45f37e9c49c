// Exact IoU of oriented boxes, by the method that geometry/overlap.py explains.
#pragma once

#include "common.cuh"

namespace diffdet {

// How far from `from` to `to` the value `at` lies, within [0, 1].
DIFFDET_DEVICE float fraction(float at, float from, float to) {
  return clamp((at - from) / (fabsf(to - from) > 1e-9f ? to - from : 1.0f), 0, 1);
}

// The integral of clamp(x) d clamp(y) along one edge.
DIFFDET_DEVICE float clamped_edge(float x0, float y0, float x1, float y1, float half_w, float half_h) {
  const float top = clamp(y0, -half_h, half_h), bottom = clamp(y1, -half_h, half_h);
  const float start = x0 + (x1 - x0) * fraction(top, y0, y1), end = x0 + (x1 - x0) * fraction(bottom, y0, y1);
  const float first = clamp(start, -half_w, half_w), last = clamp(end, -half_w, half_w);
  const float middle = (fraction(first, start, end) + fraction(last, start, end)) / 2;
  return (last + (first - last) * middle) * (bottom - top);
}

DIFFDET_DEVICE bool may_overlap(const Box& a, const Box& b) {
  const float dx = a.cx - b.cx, dy = a.cy - b.cy;
  const float reach = (sqrtf(a.w * a.w + a.h * a.h) + sqrtf(b.w * b.w + b.h * b.h)) / 2;
  return dx * dx + dy * dy < reach * reach;
}

DIFFDET_DEVICE float iou(const Box& a, const Box& b) {
  if (!may_overlap(a, b)) return 0;
  // a's centre and half sides, in b's frame.
  const float dx = a.cx - b.cx, dy = a.cy - b.cy, cos_b = cosf(b.angle), sin_b = sinf(b.angle);
  const float x = dx * cos_b + dy * sin_b, y = dy * cos_b - dx * sin_b;
  const float c = cosf(a.angle - b.angle) / 2, s = sinf(a.angle - b.angle) / 2;
  const float ux = a.w * c, uy = a.w * s, vx = -a.h * s, vy = a.h * c;
  const float xs[4] = {x - ux - vx, x + ux - vx, x + ux + vx, x - ux + vx};
  const float ys[4] = {y - uy - vy, y + uy - vy, y + uy + vy, y - uy + vy};
  float shared = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) shared += clamped_edge(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4], b.w / 2, b.h / 2);
  const float area_a = a.w * a.h, area_b = b.w * b.h;
  shared = clamp(shared, 0, fminf(area_a, area_b));
  return shared > 0 ? shared / (area_a + area_b - shared) : 0;
}

}  // namespace diffdet
