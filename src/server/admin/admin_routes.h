#pragma once

#include "server/dialects/common/fields.h"
#include "server/service/service.h"

namespace shoal::api {

// These throw an Error before any part of the reply is made.

using ReplyPtr = std::unique_ptr<http::Reply>;

ReplyPtr start_expert_record(const Service& service, const Field& body, http::Wake wake);
ReplyPtr stop_expert_record(const Service& service, const Field& body, http::Wake wake);
ReplyPtr dump_expert_record(const Service& service, const Field& body, http::Wake wake);

ReplyPtr start_profile(const Service& service, const Field& body, http::Wake wake);
ReplyPtr stop_profile(const Service& service, const Field& body, http::Wake wake);

ReplyPtr update_weights(const Service& service, const Field& body, http::Wake wake);
ReplyPtr pause_generation(const Service& service, const Field& body, http::Wake wake);
ReplyPtr continue_generation(const Service& service, const Field& body, http::Wake wake);
ReplyPtr release_memory(const Service& service, const Field& body, http::Wake wake);
ReplyPtr resume_memory(const Service& service, const Field& body, http::Wake wake);
ReplyPtr load_adapter(const Service& service, const Field& body, http::Wake wake);
ReplyPtr unload_adapter(const Service& service, const Field& body, http::Wake wake);

Json model_cards(const Service& service);  // The model's, and then its adapters'.
http::Piece list_models(const Service& service, const Field& body);
http::Piece model_info(const Service& service, const Field& body);
http::Piece server_info(const Service& service, const Field& body);
http::Piece get_load(const Service& service, const Field& body);
http::Piece list_loads(const Service& service, std::string_view target);
http::Piece metrics(const Service& service, const Field& body);
http::Piece flush_cache(const Service& service, const Field& body);
http::Piece abort_request(const Service& service, const Field& body);

}  // namespace shoal::api
