#pragma once

// The flags of every command that serves HTTP.

#include "flags/flag_table.h"
#include "net/http/server_options.h"

namespace shoal::http {

// Opens the sections "Server" and "HTTPS". The keys are among them.
void declare_server_flags(FlagTable& flags, ServerOptions& options);

// These two add to the section that is open.
void declare_keys(FlagTable& flags, Keys& keys);
void declare_request_memory(FlagTable& flags, int64_t& bytes);

// Throws the Error that a server with these files would.
void check_tls_files(const TlsFiles& files);

}  // namespace shoal::http
