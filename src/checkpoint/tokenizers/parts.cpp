#include "checkpoint/tokenizers/parts.h"

#include "base/base64.h"
#include "base/format.h"

namespace sluice::tokenizers {
namespace {

constexpr const char* kSpaceMark = "\u2581";

Json replace(const char* kind, const char* from, const char* to) {
  return {{"type", "Replace"}, {"pattern", {{kind, from}}}, {"content", to}};
}

Json metaspace(const char* scheme, bool split) {
  return {{"type", "Metaspace"}, {"replacement", kSpaceMark}, {"prepend_scheme", scheme}, {"split", split}};
}

// Encoders frame a pair as BERT and RoBERTa do, and decoders frame each of its texts.
Json post_processor(const Parts& parts) {
  const std::string type = parts.model.value("type", "BPE");
  if (parts.is_encoder && parts.first && parts.last) {
    return {{"type", type == "WordPiece" ? "BertProcessing" : "RobertaProcessing"},
            {"cls", Json::array({"", *parts.first})},
            {"sep", Json::array({"", *parts.last})}};
  }
  Json processor{{"type", "TemplateProcessing"}};
  for (const auto& [name, token] : {std::pair("first", parts.first), std::pair("last", parts.last)}) {
    processor["special_tokens"][name]["ids"] = token ? Json::array({*token}) : Json::array();
  }
  for (const int text : {0, 1}) {
    for (const auto& [kind, id] : {std::pair("SpecialToken", "first"), std::pair("Sequence", text == 0 ? "A" : "B"),
                                   std::pair("SpecialToken", "last")}) {
      processor["pair"].push_back({{kind, {{"id", id}, {"type_id", text}}}});
    }
    if (text == 0) processor["single"] = processor["pair"];
  }
  return processor;
}

// A tree of half a million strings would take ten times as long as writing them out.
void append_string(std::string& json, std::string_view text) {
  json += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      json += sluice::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  json += '"';
}

// Ends a list whose every element is followed by a comma.
void close(std::string& json, std::string_view closing) {
  if (json.back() == ',') json.pop_back();
  json += closing;
}

void append_added_tokens(std::string& json, const Parts& parts) {
  json += R"("added_tokens":[)";
  for (size_t id = 0; id < parts.pieces.size(); ++id) {
    const Piece& piece = parts.pieces[id];
    if (piece.role < Piece::Role::added) continue;
    json += sluice::format(R"({{"id":{},"special":{},"lstrip":{},"rstrip":{},"content":)", id,
                           piece.role == Piece::Role::special, piece.lstrip, piece.rstrip);
    append_string(json, piece.spelling);
    json += "},";
  }
  close(json, "],");
}

void append_scored_pieces(std::string& json, const Parts& parts) {
  const bool base64 = parts.model.value("base64", false);
  json += R"("vocab":[)";
  for (const Piece& piece : parts.pieces) {
    if (piece.role == Piece::Role::absent || (base64 && piece.role != Piece::Role::ordinary)) {
      json += "null,";
      continue;
    }
    json += '[';
    append_string(json, piece.spelling);
    json += sluice::format(",{}],", piece.score);
  }
  close(json, "],");
}

void append_pieces_and_merges(std::string& json, const Parts& parts) {
  json += R"("vocab":{)";
  for (size_t id = 0; id < parts.pieces.size(); ++id) {
    if (parts.pieces[id].role == Piece::Role::absent) continue;
    append_string(json, parts.pieces[id].spelling);
    json.append(":").append(std::to_string(id)).append(",");
  }
  close(json, R"(},"merges":[)");
  for (const std::string_view merge : parts.merges) {
    append_string(json, merge);
    json += ',';
  }
  close(json, "],");
}

}  // namespace

Parts sentence_piece_bpe(Prefix prefix) {
  Parts parts{.model = {{"type", "BPE"}, {"byte_fallback", true}}};
  parts.pre_tokenizer = metaspace(prefix == Prefix::first ? "first" : "never", /*split=*/false);
  if (prefix == Prefix::each) parts.normalizer = {{"type", "Prepend"}, {"prepend", kSpaceMark}};
  Json steps =
      Json::array({replace("String", kSpaceMark, " "), Json{{"type", "ByteFallback"}}, Json{{"type", "Fuse"}}});
  if (prefix != Prefix::none) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  parts.decoder = {{"type", "Sequence"}, {"decoders", steps}};
  return parts;
}

Parts unigram(std::string_view character_map, bool prefix_space, bool collapses_spaces, Token unknown) {
  Parts parts{.model = {{"type", "Unigram"}, {"unk_id", unknown}}, .scored = true, .is_encoder = true};
  Json steps = Json::array();
  if (!character_map.empty()) {
    steps.push_back({{"type", "Precompiled"}, {"precompiled_charsmap", to_base64(character_map)}});
  }
  if (collapses_spaces) {
    steps.push_back({{"type", "Strip"}});
    steps.push_back(replace("Regex", " {2,}", " "));
  }
  parts.normalizer = {{"type", "Sequence"}, {"normalizers", steps}};
  parts.decoder = parts.pre_tokenizer = metaspace(prefix_space ? "always" : "never", /*split=*/true);
  return parts;
}

Parts word_piece(bool lowercase, bool strip_accents, bool isolate_ideographs, std::string_view unknown) {
  return {.normalizer = {{"type", "BertNormalizer"},
                         {"lowercase", lowercase},
                         {"strip_accents", strip_accents},
                         {"handle_chinese_chars", isolate_ideographs}},
          .pre_tokenizer = {{"type", "BertPreTokenizer"}},
          .decoder = {{"type", "WordPiece"}},
          .model = {{"type", "WordPiece"}, {"unk_token", unknown}},
          .is_encoder = true};
}

std::string to_json(const Parts& parts) {
  std::string json = to_text(Json{{"normalizer", parts.normalizer},
                                  {"pre_tokenizer", parts.pre_tokenizer},
                                  {"post_processor", post_processor(parts)},
                                  {"decoder", parts.decoder}});
  json.back() = ',';
  append_added_tokens(json, parts);
  json += R"("model":{)";
  parts.scored ? append_scored_pieces(json, parts) : append_pieces_and_merges(json, parts);
  return json.append(to_text(parts.model).substr(1)).append("}");
}

}  // namespace sluice::tokenizers
