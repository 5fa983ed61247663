package org.flinkgpu.embedded;

import java.util.Map;
import java.util.Optional;
import java.util.Set;
import org.apache.flink.client.program.PerJobMiniClusterFactory;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.io.network.netty.InboundChannelHandlerFactory;
import org.apache.flink.shaded.netty4.io.netty.channel.ChannelHandler;
import org.apache.flink.shaded.netty4.io.netty.channel.ChannelHandlerContext;
import org.apache.flink.shaded.netty4.io.netty.channel.ChannelInboundHandlerAdapter;

/**
 * Hangs up on whoever calls an embedded job's REST port, which would run any user's code. Flink
 * always opens that port, though the job's client does not use it.
 */
public final class EmbeddedRestGuard implements InboundChannelHandlerFactory {
  private static final ConfigOption<Boolean> WEB_INTERFACE =
      ConfigOptions.key("gpu.embedded.web-interface").booleanType().defaultValue(false);

  private static final Set<String> STARTERS =
      Set.of(LastingCluster.class.getName(), PerJobMiniClusterFactory.class.getName());

  // Each endpoint makes its own guard as it starts. A cluster's or a gateway's must stay open, and
  // their configuration may look the same.
  private final boolean isEmbedded =
      StackWalker.getInstance()
          .walk(frames -> frames.anyMatch(frame -> STARTERS.contains(frame.getClassName())));

  @Override
  public int priority() {
    return Integer.MAX_VALUE;
  }

  @Override
  public Optional<ChannelHandler> createHandler(
      Configuration configuration, Map<String, String> headers) {
    if (!isEmbedded || configuration.get(WEB_INTERFACE)) {
      return Optional.empty();
    }
    return Optional.of(
        new ChannelInboundHandlerAdapter() {
          @Override
          public void handlerAdded(ChannelHandlerContext context) {
            context.channel().close();
          }
        });
  }
}
