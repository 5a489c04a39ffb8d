//! Makes and checks the tokens of `scontrol token`, which are JWTs as Slurm's are.
//!
//! Their key comes from the CA's, so every controller has it, the log never does, and a new CA
//! voids all tokens.

use std::time::Duration;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use muster_core::policy::access::{Permission, permit};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Answer, Caller, Refusal, TokenCheck, TokenIssued, TokenRequest};
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

use crate::controller::Controller;
use crate::error::RequestError;
use crate::platform::Platform;
use crate::query::context::QueryContext;

/// Times are in seconds since 1970.
#[derive(Serialize, Deserialize)]
struct Claims {
    iat: i64,
    exp: i64,
    /// The user's name, under the key that Slurm uses.
    sun: String,
    /// The host that vouched for the caller. Revoking the host voids the token.
    host: String,
    /// Whether the token may stand for any user, as one of root may.
    any_user: bool,
}

impl<P: Platform> Controller<P> {
    /// The token is returned only once the log says that it was made.
    pub(super) async fn issue_token(
        &self,
        caller: &Caller,
        context: QueryContext,
        request: &TokenRequest,
    ) -> Result<Answer, RequestError> {
        let QueryContext { state, user, now, .. } = &context;
        let is_own = request.user.is_empty() || request.user == user.name;
        let may_impersonate = permit(state, user, Permission::Impersonate, None);
        let any_user = is_own && may_impersonate.is_ok();
        if !is_own {
            may_impersonate?;
        }
        if request.user.len() > NAME_BYTES {
            return Err(refuse(Code::TooLarge).into());
        }
        let expires = *now + Duration::from_secs(request.lifespan_s.into());
        let sun = if is_own { &user.name } else { &request.user };
        let issued = TokenIssued { user: sun.clone(), expires_ms: expires.0 };
        let event = Kind::TokenIssued(issued);
        muster_core::decide::check_format(state, std::slice::from_ref(&event))?;
        self.record_read(caller, event).await?;
        let claims = Claims {
            iat: now.0 / 1000,
            exp: expires.0 / 1000,
            sun: sun.clone(),
            host: caller.host.clone(),
            any_user,
        };
        let key = EncodingKey::from_secret(&self.platform.token_key());
        let token = jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key);
        Ok(Answer { token: token.map_err(std::io::Error::other)?, ..context.heading() })
    }

    pub(super) fn check_token(
        &self,
        context: &QueryContext,
        check: &TokenCheck,
    ) -> Result<Answer, Refusal> {
        let refused = |cause: &str| refuse_with(Code::Unauthenticated, cause);
        // The expiry is checked below, by the cluster's clock.
        let mut validation = Validation::new(Algorithm::HS256);
        validation.validate_exp = false;
        let key = DecodingKey::from_secret(&self.platform.token_key());
        let decoded = jsonwebtoken::decode::<Claims>(&check.token, &key, &validation);
        let Claims { iat, exp, sun, host, any_user } =
            decoded.map_err(|_| refused("this cluster did not make the token"))?.claims;
        if Time(exp.saturating_mul(1000)) <= context.now {
            return Err(refused("the token has expired"));
        }
        if context.state.hosts().revoked_through(&host).is_some_and(|time| iat <= time.0 / 1000) {
            return Err(refused("the host on which the token was made has been revoked"));
        }
        let token_user = match &check.user {
            named if named.is_empty() || *named == sun => sun,
            named if any_user => named.clone(),
            _ => return Err(refused("the token is another user's")),
        };
        Ok(Answer { token_user, ..context.heading() })
    }
}
