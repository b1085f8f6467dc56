// Error codes. The driver API and the runtime API use the same values.
#pragma once

enum Result {
  kSuccess,
  kInvalidValue,
  kOutOfMemory,
  kNotInitialized,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext,
  kInvalidHandle = 400,
  kIllegalState,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchOutOfResources,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kNotDuringCapture = 900,
  kCaptureInvalidated,
  kCaptureMerge,
  kCaptureUnmatched,
  kCaptureUnjoined,
  kCaptureIsolation,
  kCapturedEvent = 907
};
